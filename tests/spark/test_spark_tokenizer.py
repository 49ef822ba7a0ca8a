"""`HuggingFaceTokenizer` on real Spark, against the tokenizers of transformers."""

import string
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from pyspark.ml import PipelineModel

from sparkdl_criteria.spark import HuggingFaceTokenizer

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tokenizer-1"
TEXTS = ["Sparks fly.", "", None, " ", "naïve 猫 🙂\x00", "a [SEP] b <|endoftext|>", "many words and more " * 300]


def letters(**options):
    """A tokenizer that spells each word."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    tokens += [f"##{letter}" for letter in string.ascii_lowercase]
    return transformers.BertTokenizer({token: k for k, token in enumerate(tokens)}, **options)


def expected(tokenizer, texts, **options):
    return [None if text is None else tokenizer(text, truncation=True, **options)["input_ids"] for text in texts]


@pytest.fixture(scope="module")
def texts(spark):
    return spark.createDataFrame([(text,) for text in TEXTS], "text string").coalesce(1).cache()


def test_the_ids_are_those_of_transformers(texts):
    """MiniLM's tokenizer.json asks for padding and a shorter limit, and GPT-2 adds no special tokens."""
    bert = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    cases = {
        "bert": (bert, None),
        "short": (bert, 3),
        "gpt": (transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2"), None),
        "unlimited": (letters(), None),
        "left": (letters(truncation_side="left", split_special_tokens=True), 12),
    }
    bert(["a call leaves", "its settings behind"], padding=True, truncation=True, max_length=4)
    stages = [HuggingFaceTokenizer(case[0], outputCol=name, maxLength=case[1]) for name, case in cases.items()]
    assert bert.backend_tokenizer.truncation["max_length"] == 4
    assert [stage.getMaxLength() for stage in stages] == [512, 3, 1024, None, 12]
    found = PipelineModel(stages).transform(texts).toArrow().to_pydict()
    assert found["text"] == TEXTS
    for name, (tokenizer, max_length) in cases.items():
        assert found[name] == expected(tokenizer, TEXTS, max_length=max_length), name


def test_large_batches_nulls_and_invalid_utf8(spark):
    session = spark.newSession()
    session.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 1000)
    text = "case when id = 3 then string(x'6120ff2062') when id not between 250 and 520 then repeat('a', id % 7) end"
    df = session.range(0, 600, 1, 1).selectExpr(f"struct({text} as body) as mail")
    found = HuggingFaceTokenizer(letters(), inputCol="mail.body").transform(df).select("features").collect()
    texts = ["a \ufffd b" if k == 3 else None if 250 <= k <= 520 else "a" * (k % 7) for k in range(600)]
    assert [row.features for row in found] == expected(letters(), texts)


def test_a_saved_stage_and_one_of_format_1_load(texts, tmp_path):
    tokenizer = letters(model_max_length=12, truncation_side="left", split_special_tokens=True)
    HuggingFaceTokenizer(tokenizer, outputCol="new", maxLength=9).save(tmp_path / "stage")
    stages = [HuggingFaceTokenizer.load(folder) for folder in (tmp_path / "stage", FIXTURE)]
    found = PipelineModel(stages).transform(texts).toArrow().to_pydict()
    assert found["new"] == expected(tokenizer, TEXTS, max_length=9)
    assert found["features"] == expected(tokenizer, TEXTS)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"maxLength": 2}, ValueError, "maxLength is 2, expected a whole number of at least 3"),
        ({"inputCol": "body"}, ValueError, "inputCol is 'body', expected exactly one of the columns"),
        ({"inputCol": "words"}, TypeError, "inputCol 'words' is array<string>, expected strings; .*concat_ws"),
        ({"outputCol": "Words"}, ValueError, "there is already a column 'Words'"),
    ],
    ids=["too short", "no column", "no strings", "taken"],
)
def test_bad_params(texts, params, error, message):
    with pytest.raises(error, match=f"^HuggingFaceTokenizer: {message}"):
        HuggingFaceTokenizer(letters(), **params).transform(texts.selectExpr("text", "split(text, ' ') words"))


def test_bad_tokenizers(texts):
    with pytest.raises(TypeError, match=r"tokenizer is 'gpt2', .* pass AutoTokenizer.from_pretrained"):
        HuggingFaceTokenizer("gpt2")
    with pytest.raises(TypeError, match="tokenizer is a ByT5Tokenizer, expected one that the tokenizers library backs"):
        HuggingFaceTokenizer(transformers.ByT5Tokenizer())
    with_code = letters()
    with_code.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(object())
    with pytest.raises(TypeError, match="this BertTokenizer cannot be stored as data"):
        HuggingFaceTokenizer(with_code)
    with pytest.raises(ValueError, match="there is no tokenizer; pass one"):
        HuggingFaceTokenizer().transform(texts)


COUNT_THREADS = """
import sys, numpy, psutil, tokenizers
from sparkdl_criteria.interop.text_encoder import TextEncoder

encoder = TextEncoder(numpy.frombuffer(sys.stdin.buffer.read(), "uint8"), None, "right", False, 2)
before = psutil.Process().num_threads()
encoder.start(None, threads=5)(["a b"] * 100)
print(psutil.Process().num_threads() - before, "transformers" in sys.modules)
"""


def test_a_worker_starts_as_many_threads_as_it_is_told_and_needs_no_transformers(monkeypatch):
    monkeypatch.delenv("RAYON_NUM_THREADS", raising=False)  # An encoder in this process may have set it.
    definition = letters().backend_tokenizer.to_str()
    assert subprocess.check_output([sys.executable, "-c", COUNT_THREADS], input=definition, text=True) == "5 False\n"
