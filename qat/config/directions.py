"""Whether a higher value of a metric is better, as far as its name says."""

import re

_LOSSES = {"loss", "nll", "ce", "bce", "xent", "entropy", "kl", "kld", "perplexity", "ppl", "bpc", "bpd"}
_ERRORS = {"error", "err", "mse", "rmse", "mae", "mape", "smape", "msle", "wer", "cer", "eer", "fid", "lpips", "brier"}
_SCORES = {
    *("accuracy", "acc", "top", "f", "fscore", "auc", "auroc", "auprc", "precision", "recall", "ap", "map", "iou"),
    *("miou", "dice", "jaccard", "psnr", "ssim", "snr", "sdr", "bleu", "rouge", "ndcg", "mrr", "r", "mcc", "kappa"),
    *("pearson", "spearman", "correlation", "reward", "score"),
}


def _words(name: str) -> set[str]:
    """`val/top1Acc` has the words val, top and acc. Of single letters, only those of F1 and R2 count."""
    name = name.partition("/dataloader_idx_")[0]
    split = re.findall("[a-z]{2,}|(?<![a-z])(?:f(?=1)|r(?=2))", re.sub("(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())
    return set(split)


def is_loss(name: str) -> bool:
    return bool(_words(name) & _LOSSES) or "loss" in name.lower()


def higher_is_better(name: str) -> bool | None:
    """None if the name does not say."""
    if is_loss(name) or _words(name) & _ERRORS:
        return False
    return True if any(word in _SCORES or word.endswith(("acc", "accuracy")) for word in _words(name)) else None
