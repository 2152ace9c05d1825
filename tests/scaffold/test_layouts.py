"""What `init` makes of the folders that datasets come in."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers import refused, save_image, write

from netwright.data.datasets.sources import open_dataset
from netwright.model.opening import open_job
from netwright.scaffold.survey import survey
from netwright.spec.data_source import DataSource

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs links and any character")


def photo(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (12, 12, 3))


def dataset(folders):
    for folder in folders.split():
        for number in range(4):
            save_image(f"set/{folder}/{number}.png", photo(number))
    return Path("set")


def parents(entries):
    return {Path(entry.path).parent.relative_to(Path("set").absolute()) for entry in entries}


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("car plane train", "car plane train"),
        ("car train", "car train"),
        ("car plane train/steam train/diesel", "car plane train"),
        ("control test", "control test"),
        ("invalid valid", "invalid valid"),
        ("freight_train test_tube", "freight_train test_tube"),
        ("mask no_mask", "mask no_mask"),
        ("gloves gowns masks", "gloves gowns masks"),
        ("mask_images normal_images", "mask_images normal_images"),
        ("face_mask_data no_face_data", "face_mask_data no_face_data"),
        ("cat dog @eaDir/x cat/@eaDir/0.png __MACOSX/cat $RECYCLE.BIN", "cat dog"),
        ("car/train car/val plane/train plane/val train/train train/val", "car plane train"),
        ("drawings photos", "drawings photos"),
        ("part1 part2", "part1 part2"),
        ("x y", "x y"),
        ("cat/images dog/images", "cat dog"),
        ("train/car train/train", "car train"),
        ("train/cat train/dog test", "cat dog"),
        ("train/cat/images train/dog/images val/images", "cat dog"),
    ],
)
def test_real_classes_stay_classes(folders, classes, said):
    found = survey(dataset(folders), None)
    assert found.classes == classes.split()
    assert {entry.label for entry in found.val} == set(found.classes)


@pytest.mark.parametrize(
    ("train", "val", "unused"),
    [
        ("train/{}", "val/{}", "test/{}"),
        ("Training/{}", "Testing/{}", "samples"),
        ("TRAIN/{}", "test_set/{}", ""),
        ("Training/{}", "PublicTest/{}", "PrivateTest/{}"),
        ("train2019/{}", "val2019/{}", ""),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "seg_pred/seg_pred"),
        ("{}/train", "{}/valid", "{}/test"),
    ],
)
def test_a_given_split_is_kept(train, val, unused, said):
    names = ["cat", "dog"]
    found = survey(
        dataset(" ".join(f.format(n) for f in (train, val, unused) for n in names)), None
    )
    assert found.classes == names
    assert parents(found.train) == {Path(train.format(name)) for name in names}
    assert parents(found.val) == {Path(val.format(name)) for name in names}
    assert [each.code for each in said] == ["files-skipped"] * bool(unused)


@pytest.mark.parametrize(
    ("folders", "named"),
    [
        ("train valid test", "test/, train/, valid/ are splits"),
        ("train2017 val2017", "train2017/, val2017/ are splits"),
        ("train_images test_images", "are splits"),
        ("val/cat val/dog test/cat test/dog", "are splits"),
        ("trainA trainB testA testB", "splits of several sets"),
        ("train/cat train/dog other/cat other/dog", "train/, other/ may be splits"),
        ("MyTrain/a MyTrain/b x/a x/b y/a y/b", "MyTrain/, x/, y/ may be splits"),
        ("x/a x/b y/a y/b FinalTest/a FinalTest/b", "FinalTest/, x/, y/ may be splits"),
        ("train/cat train/dog val/0 val/1", "val/ has the classes 0, 1, but the training images"),
        ("images Masks_png docs figures results", "images/, Masks_png/ hold"),
        ("lung_images lung_masks", "lung_images/, lung_masks/ hold"),
        ("images masks", "images/, masks/ hold images and their annotations"),
        ("img gt overlays", "img/, gt/ hold"),
        ("images/train images/val labels/train labels/val", "images/, labels/ hold"),
        ("train/images train/masks val/images val/masks", "train/images/, train/masks/ hold"),
        ("case_a/image case_a/mask case_b/image case_b/mask", "case_a/image/, case_a/mask/"),
        ("JPEGImages SegmentationClass SegmentationObject", "JPEGImages/, SegmentationClass/"),
        ("VOC2007/JPEGImages VOC2012/JPEGImages", "numbered parts"),
        ("fold1/cat fold1/dog fold2/cat fold2/dog", "numbered parts"),
        ("pets/train/a pets/train/b pets/val/a pets/val/b samples", "of their own: pets/"),
    ],
)
def test_other_layouts_are_named(folders, named):
    (found,) = refused(survey, dataset(folders), None)
    assert found.code == "unknown-layout"
    assert named in found.message


def test_annotation_files_are_named():
    write("set/Annotations/0.xml", "<annotation/>")
    (found,) = refused(survey, dataset("JPEGImages"), None)
    assert "only JPEGImages/ holds images" in found.message
    assert f"1 .xml file(s), such as {Path('Annotations/0.xml')}" in found.message


@pytest.mark.parametrize("ending", ["", "_outline"])
def test_masks_are_known_by_their_pixels(ending):
    for number in range(4):
        save_image(f"set/lungs/{number}{ending}.png", 255 * (photo(number)[..., 0] > 99))
    (found,) = refused(survey, dataset("xray"), None)
    assert "lungs/ holds a mask for each image of xray/" in found.message


@pytest.mark.parametrize("others", ["", "a b c d e f g h"])
@pytest.mark.parametrize(
    ("images", "masks"), [("CXR_png", "masks"), ("left_images", "mask_images")]
)
def test_a_folder_named_for_masks_is_judged_by_its_pixels(images, masks, others):
    for number in range(4):
        save_image(f"set/{images}/img_{number}.png", photo(number))
        save_image(f"set/{masks}/mask_{number}.png", 255 * (photo(number) > 99))
    (found,) = refused(survey, dataset(others), None)
    assert f"{masks}/ hold images and their annotations" in found.message


def test_masks_that_pair_off_but_for_their_first_word_are_known():
    for number in range(4):
        save_image(f"set/xray/img_{number}.png", photo(number))
        save_image(f"set/lungs/lung_{number}.png", 255 * (photo(number) > 99))
    assert "lungs/ holds a mask for each" in refused(survey, Path("set"), None)[0].message


def test_a_split_may_spell_the_classes_otherwise(said):
    found = survey(dataset("train/cat train/wild_dog val/Cat val/Wild-Dog"), None)
    labels = {(Path(entry.path).parent.name, entry.label) for entry in found.val}
    assert (labels, said) == ({("Cat", "cat"), ("Wild-Dog", "wild_dog")}, [])


def test_folders_with_the_same_subfolders_get_a_warning(said):
    assert survey(dataset("cat/day cat/night dog/day dog/night"), None).classes == ["cat", "dog"]
    assert [(found.code, found.severity) for found in said] == [("unknown-layout", "warning")]


def test_an_image_that_is_damaged_in_its_middle_is_left_out(said):
    file = dataset("cat dog") / "cat" / "2.png"
    file.write_bytes(file.read_bytes()[:60] + bytes(40) + file.read_bytes()[100:])
    found = survey(Path("set"), None)
    assert len(found.train) + len(found.val) == 7
    assert [(each.code, each.file) for each in said] == [("damaged-file", str(file.absolute()))]


@needs_posix
def test_linked_folders_are_followed_but_not_in_circles():
    folder = dataset("cat dog")
    save_image("more/extra.png", photo())
    for link, target in {"set/cat/more": "more", "set/cat/up": "set", "more/again": "more"}.items():
        Path(link).symlink_to(Path(target).absolute())
    assert open_dataset(DataSource(source=str(folder))).labels.tolist() == [0] * 5 + [1] * 4


@needs_posix
def test_any_name_that_people_type_survives_the_lists(cli):
    odd = ["a\u202fb", "写真\u30001", "a\xa0b", "a\u200db", "\ufeffa", "a\u2028b", "'a' #1, b;2 "]
    for name in odd:
        for number in range(2):
            save_image(f"set/{name}/{name}{number}.png", photo())
    cli("init set")
    job = open_job(Path("set.yaml"), None)
    assert set(job.classes) == set(odd)
    for phase in ("train", "val"):
        dataset = open_dataset(job.data_sources(phase)[0], job.classes)
        for index in range(len(odd)):
            assert dataset.file(index).parent.name == job.classes[int(dataset.sample(index)[1])]


@pytest.mark.parametrize("source", ["more", "more.txt"])
def test_a_root_is_not_put_before_the_paths_of_another_source(source, said):
    save_image("more/cat/new.png", np.full((2, 2), 7))
    write("more.txt", "more/cat/new.png 0")
    data_source = DataSource(source=source, root=str(dataset("cat dog")), format="list")
    assert open_dataset(data_source).sample(0)[0].tolist() == [[[7, 7], [7, 7]]]
