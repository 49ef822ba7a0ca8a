"""The library's remedies, worded with the flags of `evaluate` in place of Python's arguments."""

from sparkdl_criteria.core.remedies import Remedy

EVALUATE_FLAGS = {
    Remedy.TIME_DISTRIBUTED: "for sequences, pass --per-step",
    Remedy.REPLACE_LABEL: "pass --ignore-label {}",
    Remedy.IGNORE_LABEL: "pass --ignore-label {}",
    Remedy.PADDING_VALUE: "pass --padding-value {}",
    Remedy.NAN_PADDING: "leave such targets out by NaN padding: pass --padding-value nan",
    Remedy.MASK_TARGET: "if it marks no target, pass it as --padding-value",
    Remedy.READ_PROBABILITIES: "pass --criterion ClassNLL --option logProbAsInput=false",
    Remedy.INDEX_BASE: "pass --option index_base={}",
    Remedy.BATCH_SIZE: "pass --batch-size",
}
