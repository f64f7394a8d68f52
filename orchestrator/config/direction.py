"""Whether a metric is best at its lowest or its highest, as far as its name says."""

import re
from collections.abc import Iterator
from typing import Literal

from orchestrator.errors import InputError

Mode = Literal["min", "max"]

# A term of several words is written as one: `crossentropy` finds cross_entropy and CrossEntropy.
_ERRORS = {"loss", "error", "err"}
_LOWER_IS_BETTER = _ERRORS | {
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
_HIGHER_IS_BETTER = _RATES | {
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
_MODIFIERS = {
    *("neg", "negative", "negated", "minus", "inv", "inverse", "std", "stddev", "var", "variance"),
    *("gap", "drop", "delta", "diff", "difference", "change", "gain", "improvement", "reduction"),
    *("increase", "decrease", "ratio", "scale", "threshold", "timeto", "stepsto", "epochsto"),
    *("until", "anti", "complement", "skill", "errorfree", "savings"),
}
"""These words may reverse a metric or change its meaning, as in accuracy_drop and loss_scale."""
_SHORTFALLS = {"distance", "penalty", "degradation", "miss", "missed", "risk", "drawdown"}
"""These are ambiguous beside a higher-is-better term: dice_distance, but not chamfer_distance."""
_NAMES_OF_LOSSES = {"var", "variance", "scale", "diff", "difference", "ratio", "change", "delta"}
"""Before the word loss, these modifiers only say which loss it is."""
_TERMS = _LOWER_IS_BETTER | _HIGHER_IS_BETTER | _MODIFIERS | _SHORTFALLS

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_PREFIXED = re.compile(r"(?:validation|valid|val|eval|test|train|dev|mean|avg|m)(\w{3,})")
_ONE_MINUS = re.compile(r"(^|[/(_ ])1 ?- ?[A-Za-z]")
_MAX_WORDS_PER_TERM = 4


def infer_mode(name: str) -> Mode | None:
    """Infer a metric's direction. Return None if its name is unknown, or its words conflict."""
    if _ONE_MINUS.search(name):
        return None
    terms = list(known_terms(name))
    modes: set[Mode] = set()
    for place, term in enumerate(terms):
        if term in _SHORTFALLS or _names_a_loss(term, terms[:place], terms[place + 1 :]):
            continue
        if term in _MODIFIERS:
            return None
        modes.add("min" if term in _LOWER_IS_BETTER else "max")
    if "max" in modes and _SHORTFALLS.intersection(terms):
        return None
    return modes.pop() if len(modes) == 1 else None


def _names_a_loss(term: str, before: list[str], after: list[str]) -> bool:
    """Whether a term only says which loss is meant, as in dice_loss, loss_iou and top5_error."""
    if term in _MODIFIERS:
        return term in _NAMES_OF_LOSSES and "loss" in after
    if term in _RATES or term in _ERRORS:  # accuracy_loss may be a loss or a drop in accuracy.
        return False
    return not _ERRORS.isdisjoint(after) or before[-1:] == ["loss"]


def known_terms(name: str) -> Iterator[str]:
    """Yield the known terms in a metric's name, in order, taking the longest match each time."""
    words = [word.lower() for word in _WORD.findall(name)]
    start = 0
    while start < len(words):
        longest = min(_MAX_WORDS_PER_TERM, len(words) - start)
        for length in range(longest, 0, -1):
            term = _term("".join(words[start : start + length]), is_one_word=length == 1)
            if term:
                yield term
                break
        start += length


def _term(word: str, is_one_word: bool) -> str | None:
    """Look a word up, also as a plural, or after a prefix as in valloss and miou."""
    stems = [word]
    if is_one_word and (prefixed := _PREFIXED.fullmatch(word)):
        stems.append(prefixed[1])
    for stem in stems:
        if stem in _TERMS:
            return stem
        singular = "loss" if stem == "losses" else stem.removesuffix("s")
        if is_one_word and singular in _TERMS:
            return singular
    return None


def required_mode(metric: str, key: str) -> Mode:
    """Infer a metric's direction, or else ask the user to give it in the setting `key`."""
    if mode := infer_mode(metric):
        return mode
    raise InputError(
        f"Set {key} to min or max: the name {metric!r} does not show which way is better."
    )
