from sparkdl_criteria.criteria.engine.base import BuiltInCriterion


class GaussianNLLCriterion(BuiltInCriterion):
    pass


class NegativeBinomialCriterion(BuiltInCriterion):
    pass


class PoissonNLLCriterion(BuiltInCriterion):
    pass


class TweedieCriterion(BuiltInCriterion):
    pass
