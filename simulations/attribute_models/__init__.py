"""How each attribute type is simulated: synthetic values, sampled counts and audit inputs."""

from aggregator.attribute_types import get_decoder
from client_sdk.privacy import attribute_types
from client_sdk.privacy.attribute_types import Attribute
from client_sdk.privacy.attribute_types.choice import OptionalChoiceAttribute
from client_sdk.privacy.attribute_types.clipped import ClippedAnyOfAttribute, PrivSetAttribute
from client_sdk.privacy.attribute_types.sketch import SketchAttribute

from .base import AnswerDistribution, AttributeModel
from .binary import AnyOfModel, YesNoModel
from .categorical import CategoricalModel, RangeModel, TextModel
from .clipped import ClippedAnyOfModel, PrivSetModel
from .sketch import SketchModel

__all__ = ["AnswerDistribution", "AttributeModel", "get_attribute_model"]

_MODELS: dict[type[Attribute], type[AttributeModel]] = {
    attribute_types.YesNoAttribute: YesNoModel,
    attribute_types.AnyOfAttribute: AnyOfModel,
    ClippedAnyOfAttribute: ClippedAnyOfModel,
    PrivSetAttribute: PrivSetModel,
    attribute_types.ChoiceAttribute: CategoricalModel,
    OptionalChoiceAttribute: CategoricalModel,
    attribute_types.BucketsAttribute: CategoricalModel,
    attribute_types.RangeAttribute: RangeModel,
    attribute_types.TextAttribute: TextModel,
    SketchAttribute: SketchModel,
}


def get_attribute_model(attribute: Attribute) -> AttributeModel:
    return _MODELS[type(attribute)](get_decoder(attribute))
