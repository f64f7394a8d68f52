"""Whether a metric is best at its lowest or its highest, as far as its name says."""

import re
from collections.abc import Iterator
from typing import Literal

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
    *("rmspe", "medae", "absrel", "hd95", "mmd", "emd"),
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
    *("dsc", "ppv", "npv", "cosinesimilarity", "eprew", "logprob", "reciprocalrank"),
}
_DOUBTS = {
    *("neg", "negative", "negated", "minus", "inv", "inverse", "std", "stddev", "var", "variance"),
    *("gap", "drop", "delta", "diff", "difference", "change", "gain", "improvement", "reduction"),
    *("increase", "decrease", "ratio", "scale", "threshold", "timeto", "stepsto", "epochsto"),
    *("until", "anti", "complement", "skill", "errorfree", "savings"),
}
"""They may turn a metric round, or make it one of something else: accuracy_drop, loss_scale."""
_SHORTFALLS = {"distance", "penalty", "degradation", "miss", "missed", "risk", "drawdown"}
"""Doubts beside a term that is best at its highest: dice_distance, but not chamfer_distance."""
_NAMES_OF_LOSSES = {"var", "variance", "scale", "diff", "difference", "ratio", "change", "delta"}
"""Doubts that only say which loss it is, if they come before that word."""
_TERMS = _LOWER | _HIGHER | _DOUBTS | _SHORTFALLS

_PIECE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SPELLING = re.compile(r"(?:validation|valid|val|eval|test|train|dev|mean|avg|m)(\w{3,})")
_ONE_MINUS = re.compile(r"(^|[/(_ ])1 ?- ?[A-Za-z]")
_MOST_PIECES = 4


def infer_mode(name: str) -> Mode | None:
    """None where the name is unknown, or its words conflict."""
    if _ONE_MINUS.search(name):
        return None
    terms = list(known_terms(name))
    modes: set[Mode] = set()
    for place, term in enumerate(terms):
        if term in _SHORTFALLS or _names_a_loss(term, terms[:place], terms[place + 1 :]):
            continue
        if term in _DOUBTS:
            return None
        modes.add("min" if term in _LOWER else "max")
    if "max" in modes and _SHORTFALLS.intersection(terms):
        return None
    return modes.pop() if len(modes) == 1 else None


def _names_a_loss(term: str, before: list[str], after: list[str]) -> bool:
    """As in dice_loss, loss_iou, var_loss and top5_error. accuracy_loss could be either."""
    if term in _DOUBTS:
        return term in _NAMES_OF_LOSSES and "loss" in after
    if term in _RATES or term in _ERRORS:
        return False
    return not _ERRORS.isdisjoint(after) or before[-1:] == ["loss"]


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
