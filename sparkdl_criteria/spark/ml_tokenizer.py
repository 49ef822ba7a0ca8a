"""A Spark ML stage from text to token ids. Saved pipelines name this module."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyspark.ml import Transformer
from pyspark.ml.param import TypeConverters
from pyspark.sql import DataFrame, types

from sparkdl_criteria.core import checks
from sparkdl_criteria.interop.text_encoder import TextEncoder
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import with_columns
from sparkdl_criteria.spark.ml_files import Held
from sparkdl_criteria.spark.ml_params import Stage, getter, param, setter

_OWNER = "HuggingFaceTokenizer"
# The library keeps far more than the id of each token, also of those that it cuts off.
_TEXTS_AT_ONCE = 256


class HuggingFaceTokenizer(Transformer, Stage):
    """A Spark ML transformer that adds the token ids of a text column, as a Hugging Face model takes them.

    The ids are those of `tokenizer(text, truncation=True)`: with the special tokens, counted from 0, and not padded.
    An empty text gets only the special tokens, and a null gets null. Invalid UTF-8 is read as U+FFFD.

    The stage keeps a copy of the tokenizer as data. Executors and `load` need the `tokenizers` library, and no hub.

    Parameters
    ----------
    tokenizer : transformers.PreTrainedTokenizerFast
        As from `AutoTokenizer.from_pretrained`. It is not a Param.
    **params : dict
        Any of the Params below.

    Other Parameters
    ----------------
    inputCol : str, default "text"
        A column of strings.
    outputCol : str, default "features"
        The new column, an array of integers.
    maxLength : int, optional
        The most ids of a text, special tokens included. By default the tokenizer's `model_max_length`, if it has one.
        A longer text is cut on the tokenizer's `truncation_side`.

    Examples
    --------
    >>> from transformers import BertTokenizer
    >>> from sparkdl_criteria.spark import HuggingFaceTokenizer
    >>> tokenizer = BertTokenizer({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "spark": 3, "##s": 4, "fly": 5})
    >>> df = spark.createDataFrame([("Sparks fly",), ("",), (None,)], ["text"])
    >>> [row.features for row in HuggingFaceTokenizer(tokenizer).transform(df).collect()]
    [[1, 3, 4, 5, 2], [1, 2], None]
    """

    inputCol = param("inputCol", "column of texts", TypeConverters.toString)
    outputCol = param("outputCol", "column for the token ids", TypeConverters.toString)
    maxLength = param("maxLength", "the most ids of a text; by default the model's limit", TypeConverters.toInt)

    getInputCol, setInputCol = getter("inputCol"), setter("inputCol")
    getOutputCol, setOutputCol = getter("outputCol"), setter("outputCol")
    getMaxLength, setMaxLength = getter("maxLength"), setter("maxLength")

    def __init__(self, tokenizer: Any = None, **params: object) -> None:
        super().__init__()
        self._setDefault(inputCol="text", outputCol="features")
        self._encoder: TextEncoder | None = None
        if tokenizer is not None:
            self._set_encoder(TextEncoder.of(_OWNER, tokenizer))
        self.setParams(**params)

    def _set_encoder(self, encoder: TextEncoder) -> None:
        self._encoder = encoder
        if encoder.model_max_length is not None:
            self._setDefault(maxLength=encoder.model_max_length)

    def _checked_encoder(self) -> TextEncoder:
        if self._encoder is None:
            raise ValueError(f"{_OWNER}: there is no tokenizer; pass one, such as AutoTokenizer.from_pretrained(name)")
        return self._encoder

    def _transform(self, dataset: DataFrame) -> DataFrame:
        df, encoder = columns.checked_frame(_OWNER, "dataset", dataset), self._checked_encoder()
        if (max_length := self.getMaxLength()) is not None:
            checks.whole_number(_OWNER, "maxLength", max_length, encoder.special_tokens + 1)
        column, field = columns.find(_OWNER, df, "inputCol", self.getInputCol())
        if not isinstance(field.dataType, types.StringType | types.VarcharType | types.CharType | types.NullType):
            raise TypeError(
                f"{_OWNER}: inputCol {field.name!r} is {field.dataType.simpleString()}, expected strings; "
                "cast it, or join an array of words with concat_ws"
            )
        shipped, encode = ship(df, encoder), None

        def compute(first_row: int, given: list[pa.Array]) -> Iterator[list[pa.Array]]:
            nonlocal encode
            # Not `shipped.value`, which would displace the model that this worker keeps for the next stage.
            encode = encode or shipped.unpack().start(max_length, tasks.context().cpus())
            for start in range(0, len(given[0]), _TEXTS_AT_ONCE):
                texts = given[0].slice(start, _TEXTS_AT_ONCE).to_pylist()
                ids = iter(encode([text.decode(errors="replace") for text in texts if text is not None]))
                yield [pa.array([None if text is None else next(ids) for text in texts], pa.list_(pa.int32()))]

        added = types.StructField(self.getOutputCol(), types.ArrayType(types.IntegerType()))
        # As bytes, because Spark's strings may hold invalid UTF-8, which Arrow would refuse to decode.
        return with_columns(_OWNER, df, [column.cast("binary")], [added], compute)

    def _state(self) -> dict[str, Any]:
        encoder = self._checked_encoder()
        return encoder._asdict() | {"definition": Held(encoder.definition)}

    def _restore(self, state: dict[str, Any]) -> None:
        stored = state | {"definition": state["definition"].value}
        self._set_encoder(TextEncoder(*(stored[name] for name in TextEncoder._fields)))
