"""`with_perplexity` beside a pandas_udf that runs transformers on padded batches of 32, on the same Spark cores.

Usage: python benchmarks/perplexity.py CONLLU [ROUNDS [TEXTS [LONG_TEXTS [MODEL]]]]

CONLLU is a treebank with `# text` and `# newpar` comments, such as UD English EWT, and may be gzipped. Half the texts
are its sentences and half its paragraphs, drawn anew in each round. The UDF loads the model once in each worker, runs
in inference mode without a KV cache, and takes the loss row by row, so that it holds the logits only once. Every side
has loaded its model before the clock starts, and the partitions hold equally many tokens. Sorting gains more the more
texts there are, so they are many. The UDF that does not sort gains nothing by that, and is timed on an eighth of them.
The workers keep glibc's default allocator, as on a cluster, so the UDF pays the page faults of its logits.

Memory is the peak resident size of one new Python worker, on texts of 1,024 tokens with the begin token. By default
there are 12, so the UDF's batch is not full and the ratio is the less favourable to us. A full batch needs 8 GB.
"""

import gzip
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import conllu
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import race
import transformers
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.apps import session
from sparkdl_criteria.spark import with_perplexity

CORES, BATCH, LONG_TOKENS = 2, 32, 1024
# In tokens. The UDF fails on a text beyond the context, and a few very long ones would decide its time.
LONGEST_PARAGRAPH = 512
OURS, PADDED, SORTED = "with_perplexity", "pandas_udf", "pandas_udf, sorted by length"
CONF = Path(__file__).resolve().parents[1] / "conf"


def with_udf(df: DataFrame, name: str, sort: bool) -> DataFrame:
    @sql.pandas_udf("perplexity double, tokens long")
    def score(columns: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
        import torch

        loaded = vars(sys).setdefault("benchmark_models", {})  # This function is unpickled anew for each task.
        if name not in loaded:
            transformers.logging.disable_progress_bar()
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
            loaded[name] = transformers.AutoTokenizer.from_pretrained(name), model.eval()
        tokenizer, model = loaded[name]

        def losses(rows: list[torch.Tensor]) -> list[float]:
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            mask = torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in rows])
            logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
            return [
                torch.nn.functional.cross_entropy(scores[: len(row) - 1], row[1:]).item()
                for scores, row in zip(logits, rows, strict=True)
            ]

        for texts in columns:
            encoded = tokenizer(texts.tolist(), add_special_tokens=False).input_ids
            rows = [torch.tensor([tokenizer.bos_token_id, *ids]) for ids in encoded]
            tokens, means = np.array(list(map(len, encoded))), np.empty(len(rows))
            order = np.argsort(tokens) if sort else np.arange(len(rows))
            with torch.inference_mode():
                for first in range(0, len(rows), BATCH):
                    means[order[first : first + BATCH]] = losses([rows[k] for k in order[first : first + BATCH]])
            yield pd.DataFrame({"perplexity": np.exp(means), "tokens": tokens})

    return df.withColumn("scores", score("text")).select("text", "scores.*")


def sides(name: str) -> dict[str, Callable[[DataFrame], DataFrame]]:
    return {
        OURS: lambda df: with_perplexity(df, name if Path(name).is_dir() else f"hf://{name}"),
        SORTED: lambda df: with_udf(df, name, sort=True),
        PADDED: lambda df: with_udf(df, name, sort=False),
    }


def read_texts(path: str) -> tuple[list[str], list[str]]:
    """The sentences and the paragraphs."""
    paragraphs: list[list[str]] = []
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as file:
        for sentence in conllu.parse_incr(file, fields=["id"]):
            if not paragraphs or any(key.startswith(("newpar", "newdoc")) for key in sentence.metadata):
                paragraphs.append([])
            paragraphs[-1].append(sentence.metadata["text"])
    return [text for paragraph in paragraphs for text in paragraph], list(map(" ".join, paragraphs))


def frame(spark: SparkSession, texts: list[str], partitions: int) -> DataFrame:
    """The texts, dealt out by length so that no core waits for another, and shuffled in each partition."""
    hands = [sorted(texts, key=len)[k::partitions] for k in range(partitions)]
    # From Arrow, since a list would be read by further Python workers, which have not loaded the model.
    table = pa.table({"text": [text for hand in hands for text in random.Random(0).sample(hand, len(hand))]})
    return spark.createDataFrame(table).coalesce(partitions)


def speed(name: str, sentences: list[str], paragraphs: list[str], rounds: int, count: int) -> None:
    encoded = transformers.AutoTokenizer.from_pretrained(name)(paragraphs, verbose=False).input_ids
    paragraphs = [text for text, ids in zip(paragraphs, encoded, strict=True) if len(ids) <= LONGEST_PARAGRAPH]
    rates: dict[str, list[float]] = {side: [] for side in sides(name)}
    worst = 0.0
    with session.started("perplexity benchmark", CONF, f"local[{CORES}]") as spark:
        for score in sides(name).values():
            score(frame(spark, sentences[: 2 * CORES], CORES)).collect()
        for seed in range(rounds):
            draw = random.Random(seed)
            texts = draw.sample(sentences, count // 2) + draw.sample(paragraphs, count // 2)
            losses = {}
            for side, score in sides(name).items():
                scored = score(frame(spark, sorted(texts, key=len)[4::8] if side == PADDED else texts, CORES))
                assert scored.rdd.getNumPartitions() == CORES
                started, rows = time.perf_counter(), scored.collect()
                rates[side].append((tokens := sum(row.tokens for row in rows)) / (time.perf_counter() - started))
                losses[side] = {row.text: math.log(row.perplexity) for row in rows}
                worst = max(worst, *(abs(loss - losses[OURS][text]) for text, loss in losses[side].items()))
                print(f"Round {seed + 1}, {side}: {rates[side][-1]:,.0f} a second of {tokens:,}", file=sys.stderr)
    print("| Side | Tokens a second | Ours over it |\n|---|---|---|")
    for side, values in rates.items():
        print(f"| {side} | {statistics.median(values):,.0f} | {race.ratio(rates[OURS], values)} |")
    print(f"\nThe largest difference in a text's loss is {worst:.1e}\n", flush=True)


def worker_peak() -> int:
    """The highest peak resident size, in bytes, among the Python workers that this process's Spark has now."""
    children = psutil.Process().children(recursive=True)
    workers = [child for child in children if "pyspark.daemon" in (child.as_dict(["cmdline"])["cmdline"] or ())]
    lines = (line for worker in workers for line in Path(f"/proc/{worker.pid}/status").read_text().splitlines())
    return max(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def memory(name: str, paragraphs: list[str], count: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(" ".join(paragraphs), add_special_tokens=False, verbose=False).input_ids
    texts = [tokenizer.decode(ids[k * LONG_TOKENS :][: LONG_TOKENS - 1]) for k in range(count)]
    peaks = {}
    for side in (OURS, PADDED):
        with session.started("perplexity benchmark", CONF, f"local[{CORES}]", [f"spark.task.cpus={CORES}"]) as spark:
            sides(name)[side](frame(spark, texts, 1)).collect()
            peaks[side] = worker_peak()
    print(f"| Side | Peak memory for {count} texts of {LONG_TOKENS:,} tokens, MB | Ours over it |\n|---|---|---|")
    for side, peak in peaks.items():
        print(f"| {side} | {peak / 1e6:,.0f} | {peaks[OURS] / peak:.2f} |")


def main(
    path: str, rounds: str = "1", texts: str = "2048", long_texts: str = "12", name: str = "distilbert/distilgpt2"
) -> None:
    print(race.machine("transformers"), end="\n\n")
    sentences, paragraphs = read_texts(path)
    speed(name, sentences, paragraphs, int(rounds), int(texts))
    memory(name, paragraphs, int(long_texts))


if __name__ == "__main__":
    main(*sys.argv[1:])
