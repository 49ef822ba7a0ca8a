"""The layouts of published data sets: names, splits, dataset.json, and where a written NIfTI mask lies."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from segmenter_data import IMAGE, LABEL, decoded, read, save

from sparkdl_criteria.apps.segmenter import dataset_json, job, nifti, pairing

NAMES = "SegTHOR_001", "Seg_01", "Mask_01", "01", "ProstateSeg_001", "BraTS-SEG-01", "Mask_RCNN_1", "liver_gt_2"


def paths(pattern, names=NAMES):
    return [Path(pattern.format(name)) for name in names]


@pytest.mark.parametrize("top", ["", "Seg data/", "segmentation/"])
@pytest.mark.parametrize(
    ("images", "label", "names"),
    [
        (["imagesTr/{}_0000.nii.gz", "imagesTr/{}_0001.nii.gz"], "labelsTr/{}.nii.gz", NAMES),
        (["images/{}.jpg"], "masks/{}.PNG", (*NAMES, "liver", "liver_seg")),
        (["images/{}.png"], "masks/{}_mask.png", NAMES),
        (["train_images/{}.png"], "train_masks/{}.png", NAMES),
        (["TrainImages/{}.png"], "TrainMasks/{}.png", NAMES),
        (["JPEGImages/{}.jpg"], "SegmentationClass/{}.png", NAMES),
        (["images/training/{}.jpg"], "annotations/training/{}.png", NAMES),
        (["{}.nii"], "{}_seg.nii", ("Seg_01", "Mask_01", "BraTS-SEG-01", "a")),
        (["{}.nii"], "{}_seg.nii", ("liver_seg", "lung_seg")),
        (["img_{}.png"], "mask_{}.png", NAMES),
        (["{0}/{0}_t1.nii", "{0}/{0}_t2.nii"], "{0}/{0}_seg.nii", NAMES),
        (["{}/imaging.nii"], "{}/segmentation.nii", NAMES),
    ],
)
def test_a_case_may_have_seg_in_its_name(top, images, label, names):
    cases = [[Path(top, image.format(name)) for image in images] for name in names]
    expected = dict(zip(paths(top + label, names), cases, strict=True))
    image_files = sorted(file for case in cases for file in case)
    pairs, channels = pairing.pair(Path(), files := sorted([*expected, *image_files]))
    assert pairs == expected
    assert sorted(pairing.unlabelled(Path(), files, channels)) == sorted(cases)


@pytest.mark.parametrize("pattern", ["{}.nii", "imagesTs/{}_0000.nii"])
def test_images_alone_are_not_taken_for_labels(pattern):
    files = paths(pattern, [name for name in NAMES if name != "01"])
    assert pairing.unlabelled(Path(), files, [""]) == [[file] for file in files]


def test_a_folder_of_labels_is_refused_until_it_is_named_itself():
    with pytest.raises(ValueError, match="if they are images, pass masks$"):
        pairing.unlabelled(Path(), [Path("masks/a.png")], [""])
    assert pairing.unlabelled(Path("masks"), [Path("masks/a.png")], [""]) == [[Path("masks/a.png")]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("images/Seg_1 images/Seg_2 labels/Seg_1", "images/Seg_2.nii has no label"),
        ("images/Seg_1 labels/Seg_1 labels/Seg_2", "labels/Seg_2.nii has no image"),
        ("images/a images/a_seg labels/a", "a_seg.nii"),
        ("a_t1 a_mask_brain a_seg", "a_mask_brain.nii has no"),
        ("imagesTr/a labelsTr/a imagesVa/b imagesVa/c labelsVa/b", "imagesVa/c.nii has no label"),
    ],
)
def test_a_stray_file_is_named_and_never_becomes_a_channel(names, message):
    with pytest.raises(ValueError, match=message):
        pairing.pair(Path(), paths("{}.nii", names.split()))


def touch(folder, names):
    for file in paths("{}.nii", names.split()):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()


def test_the_masks_beside_a_folder_show_what_its_images_are(tmp_path):
    touch(tmp_path, "images/01 images/Seg_01 masks/01 masks/Seg_01")
    files = nifti.files_in(tmp_path / "images")
    assert pairing.unlabelled(tmp_path / "images", files, [""]) == [[file] for file in files]


@pytest.mark.parametrize(
    ("names", "pairs", "skipped"),
    [
        ("imagesVa/b labelsVa/b imagesTs/c", {"labelsVa/b": "imagesVa/b"}, "imagesTs"),
        ("imagesVal/a labelsVal/a", {"labelsVal/a": "imagesVal/a"}, None),
        ("imagesVa/a labelsVa/a imagesTs/a labelsTs/a", {"labelsVa/a": "imagesVa/a", "labelsTs/a": "imagesTs/a"}, None),
        ("imagesVa/b imagesVa/b_seg", {"imagesVa/b_seg": "imagesVa/b"}, None),
        ("imagesVa/a", {}, "imagesVa"),
        ("test/images/b", {}, "test/images/b.nii"),
    ],
)
def test_splits_are_paired_or_said_to_be_left_out(tmp_path, capsys, names, pairs, skipped):
    touch(tmp_path, f"imagesTr/a labelsTr/a {names}")
    (tmp_path / "labelsTs").mkdir(exist_ok=True)
    (tmp_path / "labelsTs" / "Thumbs.db").touch()
    expected = {"labelsTr/a": "imagesTr/a"} | pairs
    found, _ = pairing.pair(tmp_path, nifti.files_in(tmp_path))
    assert found == {tmp_path / f"{label}.nii": [tmp_path / f"{image}.nii"] for label, image in expected.items()}
    printed = capsys.readouterr().out
    assert str(tmp_path / skipped) in printed if skipped else not printed


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"background": 0, "liver": "1", "ignore": 2}, {0: "background", 1: "liver", 2: "ignore"}),
        ({"whole": [1, 2], "core": [2], "Ignore": "3"}, {2: "core", 3: "ignore"}),
        ({"0": "background", "1": "Läsion", "2": "ignore"}, {0: "background", 1: "Läsion", 2: "ignore"}),
        (None, {}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_forms_of_dataset_json(tmp_path, labels, expected, encoding):
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}, ensure_ascii=False), encoding)
    assert dataset_json.names(tmp_path, [tmp_path / "labelsTr/a.nii"]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"labels": {"a": 0,}}', "dataset.json is not valid JSON .*line 1"),
        ('{"labels": {"ignore": 1.5}}', 'has {"ignore": 1.5}, expected a name with a whole number'),
        ('{"labels": {"a": 1, "ignore": 1}}', "label 1 is both 'a' and 'ignore'"),
    ],
)
def test_a_malformed_dataset_json(tmp_path, text, message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        dataset_json.names(tmp_path, [tmp_path / "a_seg.nii"])


def test_data_sets_that_disagree_on_what_to_ignore(tmp_path):
    for name in ("ignore", "liver"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "dataset.json").write_text(json.dumps({"labels": {name: 2}}))
    with pytest.raises(ValueError, match="label 2 is 'liver' in .* but 'ignore' in another"):
        dataset_json.names(tmp_path, [tmp_path / "ignore/a_seg.nii", tmp_path / "liver/a_seg.nii"])


def test_the_ignore_label_is_neither_learnt_nor_scored(command, tmp_path):
    for image, label in (("task/imagesTr/Seg_1_0000", "task/labelsTr/Seg_1"), ("valid/b", "valid/b_seg")):
        save(tmp_path / f"{image}.nii.gz", IMAGE[0])
        save(tmp_path / f"{label}.nii.gz", LABEL[0])
    (tmp_path / "task/dataset.json").write_text('{"labels": {"background": 0, "liver": 1, "ignore": 2}}')
    flags = "--train", tmp_path / "task", "--valid", tmp_path / "valid", "--out", tmp_path / "out"
    assert "Ignoring the cells with label 2" in command("train-segmenter", *flags, "--epochs", 1)
    assert job.network.Segmenter.load(tmp_path / "out").classes == {0: "background", 1: "liver"}
    assert json.loads((tmp_path / "out/metrics.json").read_text())["valid_cells"] == {"background": 7, "liver": 7}


def test_a_negative_label_names_the_flag_that_ignores_it(spark, tmp_path):
    save(tmp_path / "a.nii", IMAGE)
    save(tmp_path / "a_seg.nii", np.where(LABEL == 2, -100.0, LABEL))
    with pytest.raises(ValueError, match="is -100, .*pass --ignore-label -100"):
        read(spark, tmp_path)
    np.testing.assert_equal(read(spark, tmp_path, ignore_label=-100)[0].label, np.where(LABEL == 2, -1, LABEL))


def test_a_split_inside_the_training_folder_is_held_out(spark, tmp_path, capsys):
    for split, shift in (("Tr", 0), ("Va", 10)):
        save(tmp_path / f"images{split}/a.nii", IMAGE + shift)
        save(tmp_path / f"labels{split}/a.nii", LABEL)
    (tmp_path / "dataset.json").write_text('{"labels": {"ignore": 2}}')
    (tmp_path / "imagesTr/a.png").touch()
    (training,) = decoded(job.read(spark, str(tmp_path), job.Settings(), valid=str(tmp_path / "imagesVa")))
    (held_out,) = read(spark, tmp_path / "imagesVa", ignore_label=1)
    np.testing.assert_equal(training[1:], ([IMAGE], np.where(LABEL == 2, -1, LABEL)))
    np.testing.assert_equal(held_out[1:], ([IMAGE + 10], np.where(LABEL > 0, -1, LABEL)))
    assert "1 images that are not NIfTI" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 5), (3, 4, 5, 2)])
@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 4), (3, 0), (0, 2), (0, 0)])
def test_a_written_mask_lies_where_its_scan_does(tmp_path, rng, kind, shape, qform_code, sform_code):
    scan = kind(rng.normal(1000, 300, shape), None, dtype=np.int16)
    left_handed = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.2) * [2, 3, -4], [5, 6, 7])
    scan.header.set_qform(left_handed, qform_code)
    scan.header.set_sform(np.vstack([rng.normal(size=(3, 4)), [0, 0, 0, 1]]), sform_code)
    scan.header.set_xyzt_units("micron", "msec")
    scan.header.set_intent("z score")
    scan.header["cal_max"] = 2000
    nibabel.save(scan, tmp_path / "a.nii")
    labels = rng.integers(3, size=shape[:3], dtype=np.uint8)
    (tmp_path / "a_seg.nii.gz").write_bytes(nifti.encode_labels(labels, str(tmp_path / "a.nii")))
    scan, mask = nibabel.load(tmp_path / "a.nii"), nibabel.load(tmp_path / "a_seg.nii.gz")
    header = mask.header
    np.testing.assert_allclose(header.get_qform(), left_handed, atol=1e-5)
    np.testing.assert_equal((header.get_sform(), mask.affine), (scan.header.get_sform(), scan.affine))
    assert (header["qform_code"], header["sform_code"], type(mask)) == (qform_code, sform_code, kind)
    assert (header.get_xyzt_units(), header["cal_max"], header["intent_code"]) == (("micron", "msec"), 0, 0)
    np.testing.assert_array_equal(np.asarray(mask.dataobj), labels, strict=True)
