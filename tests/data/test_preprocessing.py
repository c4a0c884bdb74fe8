from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from jaxseg.data import boxes, layouts, phantoms, prepare
from jaxseg.data.cases import Case, Dataset
from jaxseg.data.codings import CODINGS
from jaxseg.data.preprocessing import BEFORE_FORMAT_3, Preprocessing, Window
from jaxseg.data.subjects import load_subject
from tests.data import heads, scans
from tests.data.heads import BRAIN, noisy

CLEAN = heads.brain()
BOX = ndimage.find_objects(BRAIN.astype(int))[0]
SHIFT = np.array((0.4, -0.3, 0.5))
CT = Preprocessing(windows=(Window("ct", -40, 60, 2, 20),))


def standardised(channels, brain=BRAIN):
    stacked = np.stack(list(channels.values()), -1).astype(np.float64)
    return (stacked - stacked[brain].mean(0)) / stacked[brain].std(0) * brain[..., None]


def z_scored(array):
    return (array - array.mean()) / array.std()


def there_and_back(array, mode="constant"):
    return ndimage.shift(ndimage.shift(array.astype(float), SHIFT, mode=mode), -SHIFT, mode=mode)


def turned(array):
    return ndimage.rotate(ndimage.rotate(array.astype(float), 7, reshape=False), -7, reshape=False)


def hot(array, value, count, among, dtype=np.float32):
    result = array.astype(dtype)
    result.flat[np.random.default_rng(count).choice(np.flatnonzero(among), count)] = value
    return result


def damaged(damage, names):
    return heads.scan(CLEAN | {name: damage(CLEAN[name]) for name in names})


EXACT = {
    "1e-9": lambda a: a + 1e-9,
    "ripple": lambda a: noisy(a, 1e-4),
    "ripple above 0": lambda a: a + abs(noisy(0 * a, 1e-4)),
    "ripple on an offset": lambda a: noisy(a + 100, 1e-3),
    "ripple after z-scoring": lambda a: noisy(z_scored(a), 1e-5),
    "a hot corner on an offset": lambda a: hot(a + 100, 1e6, 1, np.ones(1)),
    "hot voxels in the background": lambda a: hot(a, 32767, 200, ~ndimage.binary_dilation(BRAIN, iterations=3)),
}
RINGING = {
    "spline": there_and_back,
    "rotated": turned,
    "rounded": lambda a: np.rint(there_and_back(a)).astype(np.int16),
    "unsigned": lambda a: np.rint(there_and_back(a)).clip(0).astype(np.uint16),
    "z-scored": lambda a: there_and_back(z_scored(a), "nearest"),
    "offset and filled with 0": lambda a: there_and_back(a + 100, "nearest") * heads.ball((22, 24, 1e6)),
}


@pytest.mark.parametrize("names", [["t2"], ["t1", "t2"]], ids=["one", "all"])
@pytest.mark.parametrize("kind", EXACT)
def test_a_faint_background_changes_nothing(kind, names):
    scan = damaged(EXACT[kind], names)
    assert scan.box == BOX and np.array_equal(scan.brain, BRAIN[BOX])
    np.testing.assert_allclose(scan.image, standardised(CLEAN)[BOX], atol=5e-3)


@pytest.mark.parametrize("names", [["t2"], ["t1", "t2"]], ids=["one", "all"])
@pytest.mark.parametrize("kind", RINGING)
def test_ringing_is_not_brain(kind, names):
    scan, resampled = damaged(RINGING[kind], names), CLEAN | {name: RINGING[kind](CLEAN[name]) for name in names}
    assert scan.box == BOX and np.sum(scan.brain != BRAIN[BOX]) <= 0.01 * BRAIN.sum() * (len(names) - 1)
    assert np.mean(abs(scan.image - standardised(resampled)[BOX])) < 0.02


@pytest.mark.parametrize("offset", [300, -300])
def test_the_seam_between_an_offset_background_and_its_padding_is_not_brain(offset):
    scan = heads.scan({"t1": there_and_back(np.pad(CLEAN["t1"], 12) + offset)})
    assert scan.brain.sum() == pytest.approx(BRAIN.sum(), rel=0.02)


def test_the_ringing_of_a_sinc_is_not_brain():
    scan = damaged(lambda a: np.fft.ifftn(ndimage.fourier_shift(np.fft.fftn(a), SHIFT)).real, CLEAN)
    assert scan.brain.sum() == pytest.approx(BRAIN.sum(), rel=0.05)


@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("value", [1e6, -1e6, 1e30, 3e38, np.int16(32767), np.int16(-32768)])
def test_hot_voxels_take_their_neighbours_values(value, count, caplog):
    spiked = hot(CLEAN["t1"], value, count, ndimage.binary_erosion(BRAIN), np.result_type(value, np.int16))
    scan, spared = heads.scan(CLEAN | {"t1": spiked}), (spiked == CLEAN["t1"])[BOX]
    np.testing.assert_allclose(scan.image[spared], standardised(CLEAN)[BOX][spared], atol=0.05)
    assert abs(scan.image).max() < 6 and "t1: has hot voxels" in caplog.text


@pytest.mark.parametrize("value", [1e6, 32767])
def test_a_clump_of_hot_voxels_is_filled(value):
    spiked = np.where(heads.ball(3, (-5, 8, 0)), value, CLEAN["t1"])
    assert abs(heads.scan(CLEAN | {"t1": spiked}).image - standardised(CLEAN)[BOX]).max() < 1.5


@pytest.mark.parametrize(("radius", "gain"), [(0.9, 3), (0.9, 8), (2, 8), (7, 3), (7, 8)])
def test_bright_lesions_are_kept(radius, gain):
    channels = CLEAN | {"t1": CLEAN["t1"] * np.where(heads.ball(radius, (-3, 8, 0)), gain, 1)}
    np.testing.assert_allclose(heads.scan(channels).image, standardised(channels)[BOX], atol=5e-3, rtol=2e-3)


def planned(folder, images, label):
    """The first case as training would see it."""
    mask = scans.save(folder / "mask.nii", np.uint8(label))
    cases = [Case(str(n), str(n), {"t1": scans.save(folder / f"{n}.nii", one)}, mask) for n, one in enumerate(images)]
    task = prepare.plan_task(cases, Dataset("", tuple(cases), ("t1",), CODINGS["binary"]))
    task = prepare.fit_task(task, [load_subject(case, task, task.coding) for case in cases])
    return load_subject(cases[0], task, task.coding), task


@pytest.mark.parametrize(("radius", "gain"), [(0.7, 7), (2, 30), (4, 30)])
def test_peaks_that_most_training_scans_have_are_lesions(tmp_path, caplog, radius, gain):
    lesion = heads.ball(radius, (-2.5, 8.5, 0.5))
    images = [heads.brain(seed)["t1"] * np.where(lesion, gain, 1).astype(np.float32) for seed in range(3)]
    subject, task = planned(tmp_path, images, lesion)
    np.testing.assert_allclose(subject.image, standardised({"t1": images[0]})[BOX], atol=5e-3, rtol=2e-3)
    assert not caplog.text
    spiked = heads.scan({"t1": np.where(heads.ball(0.7, (0.5, -9.5, 0.5)), 1e6, images[0])}, task.preprocessing)
    np.testing.assert_allclose(spiked.image[lesion[BOX]], subject.image[lesion[BOX]], rtol=2e-3)


@pytest.mark.parametrize("values", [(1e4, 400, 400), (1e6, 1e6, 1e6), (32767, 32767, 32767)])
def test_rare_or_absurd_peaks_in_training_scans_are_hot(tmp_path, values):
    subject, _ = planned(tmp_path, [hot(CLEAN["t1"], value, 1, BRAIN) for value in values], heads.ball(3))
    assert subject.image.max() < 6


def test_faint_tissue_around_a_lesion_is_no_background(tmp_path, caplog):
    lesion = heads.ball(12)
    subject, _ = planned(tmp_path, [noisy(lesion * 1.0, 0.02, seed) for seed in range(3)], lesion)
    assert subject.class_counts == (np.sum(~lesion), lesion.sum()) and not caplog.text


def test_the_air_around_a_head_is_kept():
    head = heads.with_skull(CLEAN["t1"], air=8)
    for array in (head, np.pad(head, 6), z_scored(head)):
        assert heads.scan({"t1": array}).brain.sum() == head.size


def test_older_models_keep_their_preprocessing_and_are_told(caplog):
    assert np.array_equal(heads.scan(CLEAN, BEFORE_FORMAT_3).image, heads.scan(CLEAN).image) and not caplog.text
    channels = {"t1": hot(CLEAN["t1"], 1e6, 1, BRAIN), "t2": noisy(CLEAN["t2"], 1e-4)}
    expected = standardised(channels, np.ones_like(BRAIN))
    np.testing.assert_allclose(heads.scan(channels, BEFORE_FORMAT_3).image, expected, rtol=2e-3, atol=1e-4)
    assert "t1: has hot voxels, which this model" in caplog.text and "t2: has a faint background" in caplog.text


def test_each_model_of_an_ensemble_sees_its_own_preprocessing():
    channels = CLEAN | {"t2": noisy(CLEAN["t2"], 1e-4)}
    tasks = [heads.task(channels, way) for way in (Preprocessing(), BEFORE_FORMAT_3)]
    scan = heads.scan(channels, others=tasks)
    for task in tasks:
        view, alone = scan.seen_by(task), heads.scan(channels, task.preprocessing)
        assert view.box == scan.box and view.brain.sum() == alone.brain.sum()
        np.testing.assert_array_equal(view.image[boxes.within(alone.box, view.box)], alone.image)
    plain = heads.scan(channels, others=tasks[:1])
    assert plain.seen_by(tasks[0]) is plain


@pytest.mark.parametrize("padding", [-1024, -2000, -2048, -3024, -32768, 0, np.nan])
def test_ct_is_the_same_under_any_padding(padding):
    values, _ = heads.ct()
    padded = np.where(heads.ball((21, 23, 1e6)), values, padding)
    padded[22, 2, 2] = 32767
    expected = (values[ndimage.find_objects((values > -500).astype(int))[0]].clip(-40, 60) - 2) / 20
    for array in (values, padded, np.pad(padded, ((7, 3), (0, 5), (0, 0)), constant_values=padding)):
        scan = heads.scan({"ct": array}, CT)
        np.testing.assert_allclose(scan.image[..., 0], expected, atol=2e-3)
        assert scan.brain.all() and scan.image.all()


@pytest.mark.parametrize("declared", [{}, {"image": "ct"}])
def test_the_ct_window_is_learnt_from_the_training_labels(tmp_path, declared):
    cases = []
    for seed in range(3):
        values, cyst = heads.ct(seed)
        image = scans.save(tmp_path / f"{seed}.nii", values + 50 * cyst * (seed == 2))
        cases.append(
            Case(str(seed), str(seed), {"image": image}, scans.save(tmp_path / f"m{seed}.nii", cyst * np.uint8(1)))
        )
    task = prepare.plan_task(cases, Dataset("", tuple(cases), ("image",), CODINGS["binary"], normalisations=declared))
    training = [load_subject(case, task, task.coding) for case in cases[:2]]
    assert training[0].class_counts[1] == cyst.sum()
    fitted = prepare.fit_task(task, training)
    (window,) = fitted.preprocessing.windows
    assert window.centre == 2 and -55 < window.low < -40 and 45 < window.high < 60
    assert prepare.fit_task(fitted, training) == fitted and "HU" in fitted.preprocessing.summary(task.channels)


def test_a_channel_can_be_taken_as_it_is():
    prior = np.float32(0.25) * heads.ball(4) + np.float32(1e6) * heads.ball(1)
    image = heads.scan(CLEAN | {"prior": prior}, Preprocessing(unscaled=("prior",))).image
    np.testing.assert_array_equal(image[..., 2], prior[BOX].clip(max=65504))


@pytest.mark.parametrize("air", [0, 8])
def test_a_stripped_channel_gives_the_others_their_brain(air):
    channels = CLEAN | {"t1": heads.with_skull(CLEAN["t1"], air=air)}
    scan = heads.scan(channels)
    np.testing.assert_allclose(scan.image, standardised(channels)[BOX], atol=5e-3)
    assert scan.traits.kind == "brain"
    # Unless that is what the training scans are like.
    fitted = prepare.fit_task(heads.task(channels), [replace(phantoms.subject(0), traits=scan.traits)])
    assert heads.scan(channels, fitted.preprocessing).traits.kind.startswith("head")


def test_clean_real_scans_are_prepared_as_ever(real_data, caplog):
    for name in ("brats2023", "isles2022"):
        dataset = layouts.find_dataset(real_data / name)
        task = prepare.plan_task(dataset.cases, dataset)
        older = replace(task, preprocessing=BEFORE_FORMAT_3)
        scan = prepare.load_scan(dataset.cases[0], task, others=[older])
        assert np.array_equal(scan.image, scan.seen_by(older).image) and scan.traits.kind == "brain"
    assert "does not remove" not in caplog.text
