from sparkdl_criteria.criteria.engine.base import BuiltInCriterion


class BPRCriterion(BuiltInCriterion):
    pass


class TripletMarginCriterion(BuiltInCriterion):
    pass
