"""What a model sees under --augment, against NumPy's and Pillow's own operations."""

import colorsys
import math

import numpy as np
import pytest
from captured_files import echo_model
from files import read_hdf5, write_hdf5
from PIL import Image, ImageEnhance, ImageOps
from runner import checkpoints

RNG = np.random.default_rng(2)


def seen(lockstep, folder, steps, x, y=None, data=None, **options):
    """The fields of each step's one sample. `x` and `y` have the shapes and types of the model."""
    fields = {"x": x[None]} | ({} if y is None else {"y": y[None]})
    model = echo_model(folder / "echo.lockstep", {"x": fields["x"]}, dict([*fields.items()][1:]))
    data = data or write_hdf5(folder / "data.h5", **fields)
    # With this momentum, the optimizer's slot is the step's own gradient.
    recipe = {"batch": 1, "steps": steps, "lr": 0, "momentum": 1e-30, "keep": 0}
    lockstep.train(folder / "run", model=model, data=data, checkpoint_every=1, **recipe, **options)
    rows = [
        read_hdf5(path, "optimizer")["w.momentum_buffer"] for path in checkpoints(folder / "run")
    ]
    return [(row[: x.size].reshape(x.shape), row[x.size :]) for row in rows]


def nearest(candidates, got):
    errors = {name: np.abs(values - got).mean() for name, values in candidates.items()}
    return min(errors.items(), key=lambda item: item[1])


def test_a_volume_and_its_mask_take_every_flip_and_turn_together(lockstep, tmp_path):
    x, y = RNG.random((2, 3, 4, 4), np.float32), RNG.integers(9, size=(3, 4, 4))
    mean, std = np.array([0.1, 0.7])[:, None, None, None], np.array([2, 4])[:, None, None, None]
    moves = {
        (depth, side, turns): lambda a, d=depth, s=side, k=turns: np.rot90(
            a[..., ::d, :, ::s], k, (-2, -1)
        )
        for depth in (1, -1)
        for side in (1, -1)
        for turns in range(4)
    }
    options = {"augment": "flip,vflip,dflip,rot90", "mean": "0.1,0.7", "std": "2,4"}
    found = set()
    for image, mask in seen(lockstep, tmp_path, 90, x, y, **options):
        name, error = nearest({k: (move(x) - mean) / std for k, move in moves.items()}, image)
        assert error < 1e-6
        np.testing.assert_allclose(mask, moves[name](y).ravel(), atol=1e-5)
        found.add(name)
    assert found == moves.keys()


def test_vflip_turns_half_of_the_images_over(lockstep, tmp_path):
    x = RNG.random((1, 3, 5), np.float32)
    found = [
        nearest({0: x, 1: x[:, ::-1]}, a)
        for a, _ in seen(lockstep, tmp_path, 40, x, augment="vflip")
    ]
    assert max(error for _, error in found) < 1e-6
    assert 10 < sum(is_flipped for is_flipped, _ in found) < 30


def planes(image):
    return np.asarray(image, np.float32).transpose(2, 0, 1) / 255


@pytest.fixture
def photo():
    return Image.fromarray((RNG.random((24, 30, 3)) ** 2 * [200, 150, 90] + 30).astype(np.uint8))


def test_randaugment_draws_pillows_fourteen_operations(lockstep, tmp_path, photo):
    strength = 20 / 30
    results = {
        ("identity", 1): photo,
        ("posterize", 1): ImageOps.posterize(photo, 8 - round(4 * strength)),
        ("solarize", 1): ImageOps.solarize(photo, 85),
        ("autocontrast", 1): ImageOps.autocontrast(photo),
        ("equalize", 1): ImageOps.equalize(photo),
    }
    for m in (strength, -strength):
        across, down = (math.trunc(150 / 331 * extent * m) for extent in photo.size)
        matrices = {"shear x": (1, 0.3 * m, 0, 0, 1, 0), "shear y": (1, 0, 0, 0.3 * m, 1, 0)}
        matrices |= {"shift x": (1, 0, across, 0, 1, 0), "shift y": (1, 0, 0, 0, 1, down)}
        for name, matrix in matrices.items():
            results[name, m] = photo.transform(photo.size, Image.Transform.AFFINE, matrix)
        results["rotate", m] = photo.rotate(30 * m)
        for name in ("Brightness", "Color", "Contrast", "Sharpness"):
            results[name, m] = getattr(ImageEnhance, name)(photo).enhance(1 + 0.9 * m)
    candidates = {name: planes(image) for name, image in results.items()}
    found = set()
    for image, _ in seen(lockstep, tmp_path, 150, planes(photo), augment="randaugment:20:1"):
        name, error = nearest(candidates, image)
        # A shear puts whole rows exactly between two pixels.
        assert error < (0.04 if "shear" in name[0] else 0.006), name
        found.add(name)
    assert found == results.keys()


def test_jitter_acts_on_the_pixels_before_their_normalisation(lockstep, tmp_path, photo):
    x = planes(photo) / 2
    grey = np.tensordot([0.2989, 0.587, 0.114], x, 1)
    gains = []
    for image, _ in seen(lockstep, tmp_path, 20, x, augment="jitter:0.2", mean=0.5, std=0.25):
        # Brightness, contrast and saturation are all linear in these three.
        basis = np.stack(
            [x - grey, np.broadcast_to(grey - grey.mean(), x.shape), 0 * x + grey.mean()]
        )
        (colour, contrast, brightness), rest, *_ = np.linalg.lstsq(
            basis.reshape(3, -1).T, (image * 0.25 + 0.5).ravel(), rcond=None
        )
        assert rest[0] < 1e-6
        gains.append([brightness, contrast / brightness, colour / contrast])
    assert (np.abs(np.array(gains) - 1) < 0.201).all() and (np.ptp(gains, axis=0) > 0.25).all()


def test_hue_jitter_turns_all_pixels_by_one_angle(lockstep, tmp_path):
    x = RNG.random((3, 4, 4), np.float32)

    def hsv(image):
        return np.array([colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(3, -1).T])

    angles = []
    for image, _ in seen(lockstep, tmp_path, 12, x, augment="jitter:0:0.3"):
        change = hsv(image) - hsv(x)
        turns = (change[:, 0] + 0.5) % 1 - 0.5
        assert np.abs(change[:, 1:]).max() < 1e-5 and np.ptp(turns) < 1e-4
        angles.append(turns[0])
    assert -0.3 <= min(angles) < -0.1 and 0.1 < max(angles) <= 0.3


def test_erase_clears_one_box_with_its_probability(lockstep, tmp_path):
    x = 1 + RNG.random((2, 20, 20), np.float32)
    areas = []
    for image, _ in seen(lockstep, tmp_path, 60, x, augment="erase:0.7"):
        is_cleared = np.abs(image[0]) < 1e-6
        assert (is_cleared == np.outer(is_cleared.any(1), is_cleared.any(0))).all()
        np.testing.assert_allclose(image, x * ~is_cleared, atol=1e-6)
        areas += [is_cleared.mean()] * int(is_cleared.any())
    assert 32 < len(areas) < 52 and min(areas) > 0.01 and 0.25 < max(areas) < 0.37


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_resized_crop_reaches_the_ends_of_a_wide_photo(lockstep, tmp_path, suffix):
    # Red tells the column and green the row.
    rows, columns = np.mgrid[:128, :256]
    for name in "ab":
        (tmp_path / "photos" / name).mkdir(parents=True)
        pixels = np.stack([columns, rows, 0 * rows], -1).astype(np.uint8)
        Image.fromarray(pixels).save(
            tmp_path / "photos" / name / f"0.{suffix}", quality=98, subsampling=0
        )
    options = {
        "augment": "resized-crop",
        "image_size": 16,
        "crop_size": 8,
        "data": tmp_path / "photos",
    }
    boxes = []
    for image, _ in seen(
        lockstep, tmp_path, 60, np.zeros((3, 8, 8), np.float32), np.int64(0), **options
    ):
        # The inner pixels lie on a line, whose ends are the box's.
        lines = [
            np.polyfit(np.arange(1, 7) + 0.5, 255 * x[1:7] + 0.5, 1)
            for x in (image[0, 4], image[1, :, 4])
        ]
        boxes.append([lines[0][1], 8 * lines[0][0], lines[1][1], 8 * lines[1][0]])
    left, width, top, height = np.array(boxes).T
    assert -3 < left.min() < 15 and 241 < (left + width).max() < 259
    assert top.min() > -3 and (top + height).max() < 131
    assert (width * height > 0.07 * 128 * 256).all() and (
        np.abs(np.log(width / height)) < 0.35
    ).all()


def test_the_range_of_masks_covers_what_a_crop_can_reach(lockstep, tmp_path):
    mask = np.zeros((8, 24), np.uint8)
    mask[:, :4] = 255
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        Image.fromarray(mask).save(tmp_path / folder / "0.png")
    options = {"data": f"{tmp_path}/images+{tmp_path}/masks", "loss": "binary-cross-entropy"}
    options |= {"image_size": 8, "augment": "resized-crop", "hidden": 2, "batch": 1}
    assert "0 to 255 (divided by 255)" in lockstep("train", out=tmp_path / "run", **options).stdout


def test_a_folder_gives_one_hot_rows_for_mixing(lockstep, tmp_path):
    for level, name in enumerate("abc"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("L", (2, 2), 100 * level).save(tmp_path / "photos" / name / "0.png")
    fields = {"x": np.zeros((1, 1, 2, 2), np.float32)}, {"y": np.zeros((1, 3), np.float32)}
    recipe = {"model": echo_model(tmp_path / "echo.lockstep", *fields), "data": tmp_path / "photos"}
    recipe |= {"val_data": recipe["data"], "augment": "mixup:1", "batch": 2, "steps": 1, "lr": 1}
    lockstep.train(tmp_path / "run", **recipe, shuffle=False)
    means = -read_hdf5(checkpoints(tmp_path / "run")[-1], "model/w")
    np.testing.assert_allclose(means, [50 / 255] * 4 + [0.5, 0.5, 0], atol=1e-6)


@pytest.mark.parametrize(
    "x, y, augment, advice",
    [
        ((1, 8, 8), (1, 4, 4), "randaugment", "but not 'y' with it"),
        ((1, 8, 8), (1, 4, 4), "cutmix", "cannot paste"),
        ((1, 4, 6, 6), (2, 6, 6), "dflip", "is its depth"),
    ],
)
def test_a_target_that_cannot_follow_is_refused(lockstep, tmp_path, x, y, augment, advice):
    data = write_hdf5(tmp_path / "data.h5", x=RNG.random((3, *x)), y=RNG.random((3, *y)))
    assert advice in lockstep.refusal(
        "train", out=tmp_path / "run", data=data, loss="mse", augment=augment
    )


@pytest.mark.parametrize(
    "options, advice",
    [
        ({"augment": "rot90", "synthetic_shape": "1x4x6"}, "needs square images"),
        ({"augment": "dflip"}, "needs volumes"),
        ({"augment": "jitter", "synthetic_shape": "2x4x4"}, "grey or RGB"),
        ({"augment": "cutmix", "synthetic_shape": "9"}, "needs images"),
        ({"augment": "jitter:2"}, "--augment jitter"),
        ({"augment": "randaugment:31"}, "--augment randaugment"),
        ({"augment": "mixup:0"}, "--augment mixup"),
        ({"augment": "erase:0.5:2"}, "at most 1 amount"),
        ({"augment": "mixup", "model": "gpt"}, "no meaning for text"),
    ],
    ids=str,
)
def test_what_does_not_fit_the_samples_is_refused(lockstep, tmp_path, options, advice):
    assert advice in lockstep.refusal("train", out=tmp_path, data="synthetic", **options)


def test_what_would_mislead_a_captured_model_is_refused(lockstep, tmp_path):
    fields = {"x": 255 * RNG.random((2, 1, 4, 4), np.float32), "y": np.zeros((2, 4, 4), np.int64)}
    model = echo_model(tmp_path / "echo.lockstep", {"x": fields["x"]}, {"y": fields["y"]})
    data = write_hdf5(tmp_path / "data.h5", x=fields["x"].astype(np.uint8), y=fields["y"])
    recipe = {"model": model, "data": data, "batch": 2}
    for options, advice in [
        ({"augment": "mixup", "divide_by": 255}, "float targets"),
        ({"augment": "jitter", "divide_by": 2}, "give --divide-by"),
        ({"augment": "randaugment", "divide_by": 255}, "but not 'y' with it"),
    ]:
        assert advice in lockstep.refusal("train", out=tmp_path / "run", **recipe, **options)
    lockstep.train(tmp_path / "run", **recipe, augment="cutmix", divide_by=255)
