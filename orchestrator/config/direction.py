"""Whether a metric is best at its lowest or its highest, as far as its name says."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from orchestrator.errors import InputError

Mode = Literal["min", "max"]

# A term of several words is written as one: `crossentropy` finds cross_entropy and CrossEntropy.
_ERRORS = {"loss", "error", "err"}
_LOWER = _ERRORS | {
    *("mse", "rmse", "mae", "mape", "smape", "wape", "wmape", "mase", "msle", "rmsle", "nmse"),
    *("nrmse", "crps", "pinball", "deviance", "huber", "cost", "regret", "aic", "bic"),
    *("nll", "negloglikelihood", "negativeloglikelihood", "negelbo", "negativeelbo", "logloss"),
    *("ce", "bce", "crossentropy", "xent", "kl", "kld", "brier", "ece", "misclassification"),
    *("perplexity", "ppl", "bpc", "bpb", "bpd", "bitsper"),
    *("wer", "cer", "ter", "eer", "fpr", "fnr", "falsepositiverate", "falsenegativerate"),
    *("fid", "kid", "lpips", "inceptiondistance", "epe", "mpjpe", "ade", "fde"),
    *("hausdorff", "chamfer", "wasserstein", "levenshtein", "editdistance", "hammingdistance"),
    *("latency", "runtime", "flops", "modelparameters"),
}
_RATES = {"accuracy", "accuracies", "acc", "precision", "recall"}
_HIGHER = _RATES | {
    *("f1", "f2", "fbeta", "fscore", "fmeasure", "sensitivity", "specificity", "tpr", "tnr"),
    *("auc", "auroc", "aucroc", "rocauc", "auprc", "aupr", "aucpr", "prauc", "ap", "map"),
    *("mcc", "matthews", "kappa", "qwk", "exactmatch", "em", "topk", "top1", "top3", "top5"),
    *("top10", "dice", "iou", "jaccard", "intersectionoverunion", "panopticquality"),
    *("r2", "rsquared", "explainedvariance", "pearson", "pearsonr", "spearman", "spearmanr"),
    *("kendall", "correlation", "corrcoef", "concordance", "cindex", "silhouette", "nmi", "ari"),
    *("bleu", "sacrebleu", "rouge", "rougel", "rougelsum", "meteor", "chrf", "cider", "bertscore"),
    *("ndcg", "dcg", "mrr", "hitrate", "hitratio", "hit", "passat", "successrate", "winrate"),
    *("psnr", "ssim", "msssim", "snr", "sdr", "sisdr", "sisnr", "signalnoiseratio", "pesq", "stoi"),
    *("inceptionscore", "clipscore", "reward", "return", "elbo", "likelihood", "loglikelihood"),
    *("pass1", "pass5", "pass10", "pass100", "passk", "passrate"),
    *("sharpe", "sharperatio", "throughput"),
}
_DOUBTS = {
    *("neg", "negative", "negated", "minus", "inv", "inverse", "std", "stddev", "var", "variance"),
    *("gap", "drop", "delta", "diff", "difference", "change", "gain", "improvement", "reduction"),
    *("increase", "decrease", "ratio", "scale", "threshold", "timeto", "stepsto", "epochsto"),
}
"""They may turn a metric round, or make it one of something else: accuracy_drop, loss_scale."""
_TERMS = _LOWER | _HIGHER | _DOUBTS

_PIECE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SPELLING = re.compile(r"(?:validation|valid|val|eval|test|train|dev|mean|avg|m)(\w{3,})")
_MOST_PIECES = 4


def infer_mode(name: str) -> Mode | None:
    """None where the name is unknown, or its words conflict."""
    terms = list(known_terms(name))
    modes: set[Mode] = set()
    for place, term in enumerate(terms):
        if term in _DOUBTS:
            return None
        # dice_loss and top5_error are a loss and an error. accuracy_loss could be either.
        qualifies = term not in _RATES and not _ERRORS.isdisjoint(terms[place + 1 :])
        if not qualifies:
            modes.add("min" if term in _LOWER else "max")
    return modes.pop() if len(modes) == 1 else None


def known_terms(name: str) -> Iterator[str]:
    """In the name's order, each as long as it can be."""
    pieces = [piece.lower() for piece in _PIECE.findall(name)]
    while pieces:
        for count in range(min(_MOST_PIECES, len(pieces)), 0, -1):
            if term := _term("".join(pieces[:count]), is_one_word=count == 1):
                yield term
                break
        del pieces[:count]


def _term(word: str, is_one_word: bool) -> str | None:
    """Also in the plural, and after a prefix, as in valloss and miou."""
    stems = [word]
    if is_one_word and (prefixed := _SPELLING.fullmatch(word)):
        stems.append(prefixed[1])
    for stem in stems:
        if stem in _TERMS:
            return stem
        singular = "loss" if stem == "losses" else stem.removesuffix("s")
        if is_one_word and singular in _TERMS:
            return singular
    return None


def required_mode(metric: str, key: str) -> Mode:
    """`key` is the setting that would have said it."""
    if mode := infer_mode(metric):
        return mode
    raise InputError(
        f"Set {key} to min or max: the name {metric!r} does not show which way is better."
    )


def with_stored_modes(
    settings: dict[str, Any], kind: str, objectives: Mapping[str, str]
) -> dict[str, Any]:
    """A job's settings, with the directions that it began with wherever names say otherwise."""
    if all(infer_mode(metric) == mode for metric, mode in objectives.items()):
        return settings
    train, sweep = settings.get("train") or {}, settings.get("sweep") or {}
    if kind == "train" and settings.get("run") is None:
        mode = train.get("mode") or objectives.get(train.get("metric", "val/loss"))
        return settings | {"train": train | {"mode": mode}}
    named = sweep.get("metric", train.get("metric", "val/loss"))
    metrics = [named] if isinstance(named, str) else named
    if "mode" in sweep or metrics != list(objectives):
        return settings
    modes = [
        (metric == train.get("metric", "val/loss") and train.get("mode")) or mode
        for metric, mode in objectives.items()
    ]
    return settings | {"sweep": sweep | {"mode": modes if len(modes) > 1 else modes[0]}}
