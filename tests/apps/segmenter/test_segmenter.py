"""The segmenter's readers, its patches and scores, and the job under a real spark-submit."""

import json
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import pytest
from PIL import Image
from segmenter_data import IMAGE, LABEL, decoded, read, save, write_parquet

from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.apps.segmenter import Segmenter, cases, job, network, nifti, patches


def run(spark, tmp_path, train, valid=None, **settings):
    folder = ResultFolder("job", str(tmp_path / "out"), job.FILES, False)
    job.run(spark, str(train), valid and str(valid), folder, job.Settings(**settings))
    return json.loads((folder.path / "metrics.json").read_text())


@pytest.mark.parametrize(
    ("images", "label"),
    [
        (["images/c{}.nii.gz"], "labels/c{}.nii.gz"),
        (["imagesTr/c_{}_0000.nii.gz", "imagesTr/c_{}_0001.nii.gz"], "labelsTr/c_{}.nii.gz"),
        (["c{}.NII"], "C{} Mask.nii.gz"),
        (["c{}_image.nii"], "c{}_label.nii"),
        (["volume-{}.nii"], "segmentation-{}.nii"),
        (["c{}/imaging.nii.gz"], "c{}/segmentation.nii.gz"),
        (["c{0}/c{0}_flair.nii", "c{0}/c{0}_t1.nii"], "c{0}/c{0}_seg.nii"),
        (["raw/c{}.nii"], "labels/c{}.nii"),
        (["ct/c{}.nii", "pet/c{}.nii"], "masks/c{}.nii"),
        (["sub-{}_T1w.nii"], "sub-{}_dseg.nii"),
    ],
)
def test_names_are_paired_as_people_give_them(images, label):
    expected = {Path(label.format(k)): [Path(image.format(k)) for image in images] for k in (1, 10, 11)}
    assert (
        nifti.pair(Path(), sorted([*expected, *(file for item in expected.values() for file in item)]))[0] == expected
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a1 a1_seg a10", "a10.nii has no label"),
        ("a a_seg b_seg", "b_seg.nii has no image"),
        ("a a_seg a_mask", "both look like the label"),
        ("a a_img a_seg", "the same image"),
        ("a a_seg b b_copy b_seg", "with b.nii, b_copy.nii, expected like channels"),
    ],
)
def test_names_that_leave_doubt(names, message):
    with pytest.raises(ValueError, match=message):
        nifti.pair(Path(), [Path(f"{name}.nii") for name in names.split()])


def test_nifti_files_as_people_save_them(spark, tmp_path):
    save(tmp_path / "it's 100% mine" / "a.nii.gz", np.stack([IMAGE, -IMAGE], -1), np.diag([-1, 1, 1, 1]))
    save(tmp_path / "it's 100% mine" / "a_Label.NII", LABEL[..., None].astype(float), np.eye(4))
    (tmp_path / "._a.nii.gz").write_bytes(b"resource fork")
    (tmp_path / "dataset.json").write_text("{}")
    (case,) = read(spark, tmp_path)
    np.testing.assert_equal(case[1:], ([IMAGE, -IMAGE], LABEL))


@pytest.mark.parametrize(
    ("image", "label", "affine", "message"),
    [
        (IMAGE[1:], LABEL, None, r"\(2, 4, 5\) and .* \(3, 4, 5\)"),
        (IMAGE, LABEL, np.diag([-1, 1, 1, 1]), "orientation RAS and .* LAS"),
        (IMAGE, np.stack([LABEL, LABEL], -1), None, "one number per voxel"),
        (IMAGE, IMAGE, None, r"label\[0, 0, 0\] is 0.5, expected a whole number.*a_seg.nii"),
        (IMAGE, LABEL - 2, None, r"label\[0, 0, 0\] is -2"),
        (np.where(LABEL == 1, np.nan, 0), LABEL, None, r"image\[0, 0, 1\] is nan"),
    ],
)
def test_nifti_files_that_do_not_fit(spark, tmp_path, image, label, affine, message):
    save(tmp_path / "a.nii", image)
    save(tmp_path / "a_seg.nii", label, affine)
    with pytest.raises(ValueError, match=message):
        read(spark, tmp_path)


def test_linked_folders_are_followed_and_test_images_left_out(tmp_path):
    for name in ("store/a.nii", "task/labelsTr/a.nii", "task/imagesTs/b.nii"):
        save(tmp_path / name, LABEL)
    (task := tmp_path / "task").joinpath("imagesTr").symlink_to(tmp_path / "store")
    (task / "labelsTr" / "loop").symlink_to(task)
    assert nifti.files_in(task) == [task / "imagesTr/a.nii", task / "labelsTr/a.nii"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_labels_saved_under_the_header_of_their_image(spark, tmp_path, dtype):
    nibabel.save(image := nibabel.Nifti1Image(LABEL.astype(dtype), np.eye(4)), tmp_path / "a.nii")
    nibabel.save(nibabel.Nifti1Image(LABEL * 1.0, image.affine, image.header), tmp_path / "a_seg.nii")
    np.testing.assert_equal(read(spark, tmp_path)[0].label, LABEL)
    nibabel.save(nibabel.Nifti1Image(LABEL * 0.4, image.affine, image.header), tmp_path / "a_seg.nii")
    with pytest.raises(ValueError, match="expected a whole number"):
        read(spark, tmp_path)


@pytest.mark.parametrize(("spacing", "warns"), [(None, False), (2.001, False), (3, True)])
def test_a_label_that_lies_elsewhere_is_reported(spark, tmp_path, capsys, spacing, warns):
    save(tmp_path / "a.nii", IMAGE)
    affine = spacing and np.diag([2, 2, spacing, 1])
    nibabel.save(nibabel.Nifti1Image(LABEL.astype(np.int16), affine), tmp_path / "a_seg.nii")
    np.testing.assert_equal(read(spark, tmp_path)[0].label, LABEL)
    assert ("a_seg.nii lie elsewhere" in capsys.readouterr().out) == warns


def test_validation_needs_the_same_channels(spark, tmp_path, capsys):
    for name in ("train/a_t1", "train/a_t2", "train/a_seg", "valid/b_flair", "valid/b_t1", "valid/b_seg"):
        save(tmp_path / f"{name}.nii", LABEL)
    with pytest.raises(ValueError, match=r"\('t1', 't2'\) in .* but \('flair', 't1'\)"):
        run(spark, tmp_path, tmp_path / "train", tmp_path / "valid")
    assert "train, each with the channels ('t1', 't2')" in capsys.readouterr().out


def test_axes_of_length_one_do_not_count(spark, tmp_path):
    flat = LABEL[0]
    save(tmp_path / "nifti/a.nii", IMAGE[0])
    save(tmp_path / "nifti/a_seg.nii", flat[..., None])
    write_parquet(tmp_path / "torch", image=[IMAGE], label=[flat[None]])
    write_parquet(tmp_path / "keras", image=[np.moveaxis(IMAGE, 0, -1)], label=[flat[..., None]])
    write_parquet(tmp_path / "grey", image=[IMAGE[0, ..., None]], label=[flat[..., None]])
    write_parquet(tmp_path / "volume", image=[IMAGE[None]], label=[LABEL[None]])
    expected = {"nifti": IMAGE[:1], "torch": IMAGE, "keras": IMAGE, "grey": IMAGE[:1], "volume": IMAGE[None]}
    for name, image in expected.items():
        (case,) = read(spark, tmp_path / name)
        np.testing.assert_equal((case.image.tolist(), case.label.shape), (image.tolist(), image.shape[1:]))


def test_other_files_in_a_parquet_folder_are_skipped(spark, tmp_path, capsys):
    for name in ("a.parquet", "b.PQ"):
        write_parquet(tmp_path / name, image=[IMAGE], label=[LABEL])
    (tmp_path / "README.md").write_text("Scans")
    assert len(read(spark, tmp_path)) == 2
    assert "README.md" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file_is_named(spark, tmp_path, rng, name, kept):
    save(file := tmp_path / name, rng.random((9, 9, 30)))
    save(tmp_path / "a_seg.nii", np.ones((9, 9, 30)))
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(OSError, match=f"cannot read {file} as NIfTI"):
        read(spark, tmp_path)


def test_a_huge_volume_is_refused_by_its_header(spark, tmp_path):
    (header := nibabel.Nifti1Header()).set_data_shape((1000, 1000, 1000))
    for name in ("a.nii", "a_seg.nii"):
        (tmp_path / name).write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(ValueError, match="1,000,000,000 numbers, above 268,435,456"):
        job.read(spark, str(tmp_path), job.Settings())


def test_parquet_as_people_save_it(spark, tmp_path):
    write_parquet(tmp_path / "plain", Image=[IMAGE], MASK=[LABEL == 1])
    write_parquet(tmp_path / "first", features=[IMAGE[None]], label=[(LABEL == 1) * 1.0])
    write_parquet(tmp_path / "last", **{"my.scan": [IMAGE[..., None]], "y": [(LABEL == 1) * 1]})
    for name, settings in (("plain", {}), ("first", {}), ("last", {"image_col": "my.scan", "label_col": "y"})):
        np.testing.assert_equal(read(spark, tmp_path / name, **settings)[0][1:], ([IMAGE], LABEL == 1))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [IMAGE], "label": [LABEL]}, "--image-col"),
        ({"image": [IMAGE], "label": [1]}, "3 levels of arrays and the label 0"),
        ({"image": [IMAGE, IMAGE[1:]], "label": [LABEL] * 2}, r"row 2 of t has an image of shape \(2, 4, 5\)"),
        ({"image": [IMAGE, None], "label": [LABEL] * 2}, "row 2 of t has a null in its image"),
        ({"image": [[[1, 2], [3]]], "label": [[[1, 2], [3]]]}, "arrays of 1 and of 2 elements on axis 1"),
        ({"image": [IMAGE], "label": [0 * LABEL]}, "the only label .* is 0"),
        ({"image": [IMAGE], "label": [0 * LABEL - 1]}, "no labelled pixel"),
        ({"image": [IMAGE[0, :, :4]], "label": [LABEL[0, :, :4]]}, "too small to hold out a slab"),
        ({"image": [IMAGE[None], np.stack([IMAGE] * 2)], "label": [LABEL] * 2}, "expected images of one kind"),
        ({"image": [np.ones((30, 30))], "label": [np.arange(900).reshape(30, 30)]}, "more than 256 different labels"),
    ],
)
def test_parquet_that_does_not_fit(spark, tmp_path, columns, message):
    write_parquet(tmp_path / "t", **columns)
    with pytest.raises(ValueError, match=message):
        run(spark, tmp_path, tmp_path / "t")


@pytest.mark.parametrize("count", [2, 11])
def test_nothing_is_both_trained_on_and_held_out(spark, tmp_path, count):
    images = np.arange(count * 60.0).reshape(count, 3, 4, 5)
    write_parquet(tmp_path / "t", image=images, label=[LABEL] * count)
    training, held_out = (
        np.concatenate([case.image.ravel() for case in decoded(side)])
        for side in job.read(spark, str(tmp_path), job.Settings()).split()
    )
    assert sorted([*training, *held_out]) == images.ravel().tolist()
    assert len(held_out) == (24 if count == 2 else 120)


def test_patches_cover_each_cell_and_surveys_add(rng):
    some = [
        cases.Case("a", rng.normal(1e4 + k, 1, (2, 5, 21 + k)), rng.integers(3, size=(5, 21 + k)) * k) for k in (1, 4)
    ]
    seen = np.zeros((5, 22))
    for window in patches.windows(some[0], 8):
        assert seen[window].shape == (5, 8)
        seen[window] = 1
    assert seen.all()
    both, joined = (
        patches.CaseStats.of(some[0], 8) + patches.CaseStats.of(some[1], 8),
        np.concatenate([c.image for c in some], 2),
    )
    np.testing.assert_allclose(both.scaling, [joined.mean(axis=(1, 2)), joined.std(axis=(1, 2))], rtol=1e-6)
    assert (both.labels, both.shape, both.patches) == ([0, 1, 2, 4, 8], [2, 5, 25], 7)


@pytest.mark.parametrize("shape", [(301, 515), (5, 67, 131)])
def test_tiles_leave_no_seams(rng, shape):
    model, image = network.new_model(len(shape), 1, 3, 4, 0), rng.standard_normal(shape, np.float32)
    model.set_weights([weight.astype(np.float64) * (weight.ndim > 1) for weight in model.get_weights()])
    segmenter = Segmenter(model, {0: "a", 1: "b", 2: "c"}, len(shape), 1, network.Scaling([0], [1]))
    expected = model.forward(image[None]).argmax(axis=0)
    assert len(np.unique(expected)) > 1
    assert (segmenter.segment(image) != expected).mean() < 1e-4  # Rounding may turn a near tie.


def discs(rng, count):
    for size in rng.integers(20, 45, count):
        rows, columns = np.indices((size, 40)) - rng.integers(8, 16, (2, 1, 1))
        label = np.where(np.hypot(rows, columns) < 7, 255, 0)
        yield np.stack([label + rng.normal(0, 80, label.shape), rng.normal(size=label.shape)]), label


def test_images_of_many_sizes_with_unlabelled_and_unseen_classes(spark, tmp_path, rng):
    (images, labels), valid = zip(*discs(rng, 8), strict=True), list(discs(rng, 2))
    valid[0][1][-1], valid[1][1][-1] = -1, 7
    write_parquet(tmp_path / "train", image=images, label=labels)
    write_parquet(tmp_path / "valid", image=[item[0] for item in valid], label=[item[1] for item in valid])
    metrics = run(
        spark,
        tmp_path,
        tmp_path / "train",
        tmp_path / "valid",
        epochs=30,
        classes=["air", "new", "disc"],
        scale_each=True,
    )
    stored = Segmenter.load(tmp_path / "out")
    truth, guess = (
        np.concatenate(side) for side in zip(*((label, stored.segment(image)) for image, label in valid), strict=True)
    )
    for label, name in {0: "air", 7: "new", 255: "disc"}.items():
        true, guessed = truth == label, (guess == label) & (truth >= 0)
        assert metrics["dice"][name] == pytest.approx(2 * (true & guessed).sum() / (true.sum() + guessed.sum()))
    assert (metrics["dice"]["disc"] > 0.9, metrics["dice"]["new"], stored.classes) == (True, 0, {0: "air", 255: "disc"})
    with pytest.raises(ValueError, match=r"shape \(4, 4\), expected \[2, height, width\]"):
        stored.segment(np.ones((4, 4)))


@pytest.mark.slow
def test_the_job_trains_with_cross_entropy_and_soft_dice(command, tmp_path, rng, monkeypatch):
    images, labels = zip(*discs(rng, 10), strict=True)
    write_parquet(tmp_path / "train", image=images, label=labels)
    monkeypatch.setattr(job, "fit", fit := mock.Mock(wraps=job.fit))
    flags = "--train", tmp_path / "train", "--out", tmp_path / "out", "--epochs", 30, "--workers", 2
    command("train-segmenter", *flags, "--loss", "cross-entropy+dice")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert "SoftDiceCriterion(index_base=0)" in repr(fit.call_args.args[2])
    assert metrics["settings"]["loss"] == "cross-entropy+dice"
    assert metrics["dice"]["255"] > 0.9


def test_a_segmenter_of_format_1_opens():
    stored = Segmenter.load(Path(__file__).parents[2] / "fixtures" / "segmenter-1")
    label = np.pad(np.full((8, 8), 9), 6)
    assert stored.classes == {0: "air", 9: "box"}
    np.testing.assert_array_equal(stored.segment(100 + 10 * label), label)


@pytest.mark.long
def test_the_job_segments_the_brain(submit, tmp_path):
    result = submit("train_segmenter", "--workers", "2", "--out", tmp_path)
    assert result.returncode == 0, result.stdout
    dice = json.loads((tmp_path / "metrics.json").read_text())["dice"]
    assert list(dice) == ["other", "grey matter", "white matter"]
    assert min(dice.values()) >= 0.88
    with Image.open(tmp_path / "slices.png") as picture:
        assert len(picture.getcolors(1 << 16)) > 100
