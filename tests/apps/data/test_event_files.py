"""A recommender's files as people save them, and what is said of those that cannot be read."""

import pandas as pd
import pytest

from sparkdl_criteria.apps.data import event_files
from sparkdl_criteria.apps.data.numbers import NumberFormat

pytestmark = pytest.mark.slow

ROLES = dict.fromkeys(["user", "item", "rating", "time"])
EVENTS = [("007", "010", 4.5, 86_400_000), ("7", "x", 1, 86_486_400)]


def read(spark, path, **options):
    layout = event_files.Layout(**{"chosen": ROLES} | options)
    return sorted(map(tuple, event_files.read(spark, "job", str(path), layout).collect()))


@pytest.fixture(autouse=True)
def _in_utc(spark):
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    yield
    spark.conf.unset("spark.sql.session.timeZone")


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("ratings.dat", "007::010::4.5::86400000\n\n7::x::1::86486400", {}),
        ("u.data", "\ufeff007\t010\t4.5\t1972-09-27\r\n\t\t\t\r\n7\tx\t1\t1972-09-28 00:00:00\r\n", {}),
        ("a.txt", "user item rating time\n007 010 4.5 86400000\n7 x 1 86486400\n", {}),
        ("a.txt", "010|007|86400000|4.5|a\nx|7|86486400|1|b\n", {"names": ["item", "user", "time", "rating", "note"]}),
        (
            "export.CSV",
            'Ratings by user;;;\r\r Date ;MovieID;"Stars";User ID\r27/9/1972;010;4,5; 007\r;;;\r28/9/1972;x;1;"7"\r',
            {"number_format": NumberFormat(decimal_comma=True), "time_format": "d/M/yyyy"},
        ),
    ],
)
def test_other_spellings_give_the_same_events(spark, tmp_path, name, text, options):
    (tmp_path / name).write_bytes(text.encode())
    assert read(spark, tmp_path / name, **options) == EVENTS


def test_parquet_with_numbers_as_ids(spark, tmp_path):
    frame = pd.DataFrame({"Customer": [7, 8], "sku": [1.0, 2.0], "time": pd.to_datetime([0, 5], unit="s", utc=True)})
    frame.to_parquet(path := tmp_path / "a.parquet", coerce_timestamps="us")
    assert read(spark, path, chosen=ROLES | {"item": "SKU"}) == [("7", "1", 0), ("8", "2", 5)]
    frame.assign(sku=[1.0, 2.0**53]).to_parquet(path)
    with pytest.raises(ValueError, match="row 2 of .* in sku, expected an id, which a float cannot hold"):
        read(spark, path, chosen=ROLES | {"item": "sku"})


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("kunde,ware\na,b\n", {}, "pass --user-col and --item-col .* as in --columns user,item$"),
        ("1,2,3\n", {"chosen": ROLES | {"user": "1"}}, "--user-col is 1, expected the name of a column"),
        ("user,item\na,b\n", {"names": ["user", "item"]}, "starts with the header 'user,item'; leave --columns out"),
        ("user,item\na,b\nc, \n", {}, "row 2 of .* has nothing in item, expected an id"),
        ("user,item\n,\n", {}, "holds no rows"),
        ("user;item;rating\na;b;4,5\n", {}, "row 1 of .* has '4,5' in rating, .*pass --decimal-comma"),
        ("user,item,date\na,b,01/02/2024\n", {}, "has '01/02/2024' in date, .*--time-format"),
    ],
)
def test_bad_files_get_advice(spark, tmp_path, text, options, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=f"^job: .*{message}"):
        read(spark, tmp_path / "a.csv", **options)
