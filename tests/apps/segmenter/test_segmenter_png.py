"""Folders of PNG images and masks, as people save them."""

import json
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter
from segmenter_data import IMAGE, LABEL, read, write_parquet

from sparkdl_criteria.apps.segmenter import Segmenter, job, masks, network, png

BOX = np.pad(np.ones((8, 10), np.uint8), ((3, 5), (4, 6)))
GREY = 40 + 150 * BOX
# Pascal VOC's colours for the background, its first class and its void.
VOC = [0, 0, 0, 128, 0, 0, *[9] * 759, 224, 224, 192]
OUTLINED = np.where(np.roll(BOX, 1, 0) > BOX, 255, BOX).astype(np.uint8)


def save(path, pixels, mode=None, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if palette:
        image.putpalette(palette)
    (image.convert(mode) if mode else image).save(path, **options)
    return str(path)


def save_cases(folder, labels, palettes=(None, None)):
    for k, (label, palette) in enumerate(zip(labels, palettes, strict=False)):
        save(folder / f"images/{k}.png", GREY)
        save(folder / f"masks/{k}.png", label, palette=palette)


def checked(spark, folder, **settings):
    settings = job.Settings(**settings)
    return masks.check([job.read(spark, str(folder), settings)], settings.classes, settings.ignore_label)


def test_images_and_masks_of_every_mode(spark, tmp_path, capsys):
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        save(tmp_path / f"images/{mode}.PNG", GREY, mode)
        save(tmp_path / f"masks/{mode}.png", BOX * 255, mode)
    for name, pixels in {"a.png": GREY.astype(np.uint16) * 257, "b.tif": GREY, "c.bmp": GREY}.items():
        save(tmp_path / "images" / name, pixels)
        save(tmp_path / "masks" / f"{name[0]}_mask.png", BOX > 0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(tmp_path / "images/d.JPG", np.rot90(GREY), quality=100, exif=exif)
    save(tmp_path / "masks/d.png", BOX * 255)
    (tmp_path / "classes.csv").write_text("name,value\nbox,255\n")
    cases = read(spark, tmp_path)
    assert len(cases) == 9
    for case in cases:
        np.testing.assert_allclose(case.image, [GREY] * 3, atol=2)
        np.testing.assert_equal(case.label, BOX * 255)
    printed = capsys.readouterr().out
    assert "d.JPG upright" in printed
    assert "a.png have 16 bits per value, and the model takes 8" in printed


def test_nnunet_channels_keep_their_16_bits(spark, tmp_path):
    deep = GREY.astype(np.uint16) * 20
    save(tmp_path / "imagesTr/a_0000.png", deep)
    save(tmp_path / "imagesTr/a_0001.png", BOX > 0)
    save(tmp_path / "labelsTr/a.png", BOX.astype(np.uint16) * 300)
    save(tmp_path / "imagesTs/b_0000.png", deep)
    np.testing.assert_equal(read(spark, tmp_path)[0][1:], ([deep, BOX * 255], BOX * 300.0))


def test_pascal_voc_has_more_photographs_than_masks(spark, tmp_path, capsys):
    for name in ("JPEGImages/2007_1.jpg", "JPEGImages/2007_2.jpg", "SegmentationObject/2007_1.png"):
        save(tmp_path / name, GREY)
    save(tmp_path / "SegmentationClass/2007_1.png", OUTLINED, palette=VOC)
    (case,) = read(spark, tmp_path)
    np.testing.assert_equal(case.label, OUTLINED)
    assert "2007_2.jpg" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_a_table_with_previews_is_a_table(spark, tmp_path, name):
    if name == "t.parquet":
        write_parquet(tmp_path / name, image=[IMAGE], label=[LABEL])
    else:
        (tmp_path / name).write_text(json.dumps({"image": IMAGE.tolist(), "label": LABEL.tolist()}))
    save(tmp_path / "a.png", GREY)
    save(tmp_path / "a_mask.png", BOX)
    np.testing.assert_equal(read(spark, tmp_path)[0][1:], ([IMAGE], LABEL))


@pytest.mark.parametrize(
    ("name", "mask", "message", "remedy"),
    [
        ("a_mask.jpg", BOX * 255, "is a JPEG", lambda mask: mask.point(lambda value: 255 * (value > 127))),
        ("a_mask.png", np.dstack([BOX * 255, 0 * BOX, 0 * BOX]), r"\[255, 0, 0\]", lambda mask: mask.convert("L")),
        ("a_mask.png", np.dstack([0 * BOX, BOX * 255]), "only in its alpha", lambda mask: mask.getchannel("A")),
    ],
)
def test_masks_that_hold_no_labels_and_their_remedies(tmp_path, name, mask, message, remedy):
    with pytest.raises(ValueError, match=message):
        png.mask(save(tmp_path / name, mask))
    with Image.open(tmp_path / name) as image:
        labels, _ = png.mask(save(tmp_path / "b_mask.png", remedy(image)))
    np.testing.assert_equal(labels, BOX * labels.max())
    assert labels.any()


def test_files_that_do_not_fit(spark, tmp_path):
    save(file := tmp_path / "a.png", GREY)
    save(tmp_path / "a_mask.png", BOX[1:])
    with pytest.raises(ValueError, match="a.png is shown 20 wide and 16 high, but .*a_mask.png 20 and 15"):
        read(spark, tmp_path)
    data = file.read_bytes()
    for kept in (0, 20, len(data) - 30):
        file.write_bytes(data[:kept])
        with pytest.raises(OSError, match=f"cannot read {file} as an image"):
            read(spark, tmp_path)
    for side, message in ((100_000, "is too large"), (10_000, "300,000,000 numbers")):
        header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
        file.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
        with pytest.raises(ValueError, match=f"{message}.*cut it up"):
            job.read(spark, str(tmp_path), job.Settings())
    save(stack := tmp_path / "b.tif", GREY, save_all=True, append_images=[Image.fromarray(GREY)])
    with pytest.raises(ValueError, match="b.tif has several frames"):
        png.check_images([[stack]])


@pytest.mark.parametrize(
    ("mask", "palette", "settings", "void", "said"),
    [
        (OUTLINED, None, {}, [255], "for a void"),
        (np.where(OUTLINED == 1, 90, OUTLINED), VOC, {}, [255], "for a void"),
        (OUTLINED, VOC, {"ignore_label": -1}, [], "as a class"),
        (OUTLINED, VOC, {"classes": ["air", "box", "edge"]}, [], ""),
        (BOX * 255, VOC, {}, [], ""),
        (np.where(OUTLINED == 1, 128, OUTLINED), None, {}, [], "as a class"),
    ],
)
def test_when_255_is_a_void(spark, tmp_path, capsys, mask, palette, settings, void, said):
    save_cases(tmp_path, [mask], [palette])
    assert checked(spark, tmp_path, **settings)[1] == void
    printed = capsys.readouterr().out
    assert said in printed if said else not printed


BLURRED = np.asarray(Image.fromarray(BOX * 255).filter(ImageFilter.GaussianBlur(0.7)))
BLACK, WHITE = [0] * 3, [255] * 3


@pytest.mark.parametrize(
    ("labels", "palettes", "message", "remedy"),
    [
        ([BOX * 255, BLURRED], [None] * 2, "as after smoothing", {"classes": list(map(str, np.unique(BLURRED)))}),
        ([BOX * 255, BOX], [None] * 2, "1.png marks its pixels with 1 but .*0.png with 255", {"ignore_label": 255}),
        ([BOX, 1 - BOX], [BLACK + WHITE, WHITE + BLACK], r"index 0 is the colour \(0, 0, 0\) in", None),
    ],
)
def test_masks_whose_values_are_not_classes(spark, tmp_path, labels, palettes, message, remedy):
    save_cases(tmp_path, labels, palettes)
    with pytest.raises(ValueError, match=message):
        checked(spark, tmp_path)
    for file in () if remedy else (tmp_path / "masks").iterdir():
        with Image.open(file) as mask:
            mask.convert("L").save(file)
    assert checked(spark, tmp_path, **remedy or {}) == ([], [])


def test_masks_of_one_value_are_refused(command, tmp_path):
    save_cases(tmp_path, [0 * BOX])
    with pytest.raises(ValueError, match="the only label to train on .* is 0"):
        command("train-segmenter", "--train", tmp_path, "--out", tmp_path / "out")


def test_a_palette_survives_training_and_prediction(command, spark, tmp_path):
    save_cases(data := tmp_path / "data", [OUTLINED] * 2, [VOC] * 2)
    save(tmp_path / "valid/a.png", GREY, "RGB")
    save(tmp_path / "valid/a_mask.png", OUTLINED, palette=VOC)
    command("train-segmenter", "--train", data, "--valid", tmp_path / "valid", "--out", data / "out", "--epochs", 60)
    metrics = json.loads((data / "out/metrics.json").read_text())
    assert (metrics["dice"], metrics["valid_cells"]) == ({"0": 1, "1": 1}, {"0": 230, "1": 80})
    assert len(read(spark, data)) == 2  # The picture in `out` is no image without a label.
    command("predict", "--model", data / "out", "--input", tmp_path / "valid", "--out", tmp_path / "new")
    (file,) = (tmp_path / "new").iterdir()
    labels, palette = png.mask(str(file))
    np.testing.assert_equal((file.name, labels, palette[:6]), ("a_seg.png", BOX, VOC[:6]))


@pytest.mark.parametrize("label", [255, 300])
def test_predicted_masks_are_training_labels(command, spark, tmp_path, rng, label):
    model = network.new_model(2, 3, 2, 4, 0)
    model.set_weights(rng.standard_normal(item.shape, np.float32) * (item.ndim > 1) for item in model.get_weights())
    (segmenter := Segmenter(model, {0: "a", label: "b"}, 2, 3, network.Scaling(None, None)))._save(tmp_path)
    image = rng.integers(256, size=(9, 14, 3), dtype=np.uint8)
    file = save(tmp_path / "data/images/Seg_1.png", image)
    command("predict", "--model", tmp_path, "--input", file, "--out", tmp_path / "data/masks")
    expected = segmenter.segment(np.moveaxis(image, -1, 0))
    assert np.unique(expected).tolist() == [0, label]
    np.testing.assert_equal(read(spark, tmp_path / "data")[0].label, expected)


def test_png_files_that_predict_cannot_take(command, tmp_path):
    Segmenter(network.new_model(3, 1, 2, 2, 0), {0: "a", 1: "b"}, 3, 1, network.Scaling(None, None))._save(tmp_path)
    with pytest.raises(ValueError, match="predict: .*a.png is a 2-D image, but the model was trained on volumes"):
        command("predict", "--model", tmp_path, "--input", save(tmp_path / "a.png", GREY), "--out", tmp_path / "out")
    with pytest.raises(ValueError, match="predict: .* leads to image files; pass their folder"):
        command("predict", "--model", tmp_path, "--input", tmp_path / "*.png", "--out", tmp_path / "out")
