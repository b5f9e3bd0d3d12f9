"""Decoding, landmark detection and alignment of one photo."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fedasd.data.diagnostics import ExclusionReason
from fedasd.data.ranges import FACE_DISTANCE_RANGES
from fedasd.errors import FedasdError
from fedasd.storage import Arrays

CHANNEL_COUNTS = (1, 3, 4)
MAX_PIXELS = 120_000_000
MAX_BYTES = 2**28
MIN_DECODED_SIZE = 1000  # a large photo is decoded at a reduced scale, down to this longer side
# dlib detects faces of 80 pixels or more. Most faces fill much of their photo, so detection starts
# on a small copy. Both sizes are those of the longer side, in pixels.
INITIAL_DETECTION_SIZE = 144
MAX_DETECTION_SIZE = 1400
# A face narrower than this fraction of the longer side may be one of several, so detection
# continues at the next size.
MIN_SINGLE_FACE_FRACTION = 0.3
# The positions x + iy of the eyes and the mouth in the aligned unit square.
ALIGNMENT_TEMPLATE = np.array([0.29 + 0.30j, 0.71 + 0.30j, 0.50 + 0.74j])
DISTANCE_NAMES = tuple(FACE_DISTANCE_RANGES)


def get_landmark_path(photo_path: Path) -> Path:
    """Return the path of the optional 300-W landmark file, which replaces detection."""
    return photo_path.with_suffix(".pts")


@contextmanager
def _configure_opencv() -> Iterator[None]:
    """Limit OpenCV to one thread and disable its log, then restore the caller's settings."""
    thread_count, log_level = cv2.getNumThreads(), cv2.utils.logging.getLogLevel()
    cv2.setNumThreads(1)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)
        cv2.utils.logging.setLogLevel(log_level)


@_configure_opencv()
def extract_face(path: Path, size: int, align: bool, model_path: str) -> Arrays:
    """Return the exclusion `reason` and, for a usable photo, `pixels`, `digest` and `points`."""
    decoded = _decode_image(path)
    if isinstance(decoded, ExclusionReason):
        return {"reason": np.array([decoded])}
    image, reduction_factor = decoded
    if align and (landmark_path := get_landmark_path(path)).exists():
        landmarks = _read_landmarks(landmark_path) / reduction_factor
        return _crop_face(image, landmarks, size, reduction_factor)
    detection = _detect_landmarks(image, model_path) if align else None
    return _crop_face(image, detection, size, reduction_factor)


@_configure_opencv()
def extract_array_face(array: np.ndarray, size: int, align: bool, model_path: str) -> Arrays:
    """Return what `extract_face` does, for a greyscale, RGB or RGBA array."""
    image = _convert_to_greyscale(array)
    return _crop_face(image, _detect_landmarks(image, model_path) if align else None, size, 1.0)


def _convert_to_greyscale(array: np.ndarray) -> np.ndarray:
    """Return 8-bit pixels (height, width). The channels of `array` may be first or last."""
    if array.ndim == 3 and array.shape[-1] not in CHANNEL_COUNTS:
        array = np.moveaxis(array, 0, -1)
    max_value = 1 if array.dtype.kind == "f" else 255
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in CHANNEL_COUNTS)
    if not (has_image_shape and array.size and ((array >= 0) & (array <= max_value)).all()):
        raise FedasdError(
            "X: each image must have a height, a width and optionally 1, 3 or 4 channels, with "
            "integers from 0 to 255 or floats from 0 to 1. Rescale or reshape the images."
        )
    image = np.atleast_3d(np.round(array * (255 / max_value))).astype(np.uint8, order="C")
    return image[..., 0] if image.shape[-1] == 1 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _crop_face(
    image: np.ndarray,
    landmarks: np.ndarray | ExclusionReason | None,
    size: int,
    reduction_factor: float,
) -> Arrays:
    """Resize the face at `landmarks`, or the whole `image` if they are None."""
    if isinstance(landmarks, ExclusionReason):
        return {"reason": np.array([landmarks])}
    if landmarks is None:
        landmarks = np.zeros(68, complex)
    else:
        image = _align_face(image, landmarks, size)
    pixels = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
    return {
        "reason": np.array([ExclusionReason.USED]),
        "pixels": pixels.ravel(),
        "digest": np.frombuffer(sha256(pixels.tobytes()).digest(), np.int64)[:1],
        "points": (landmarks * reduction_factor).view(float).astype(np.float32),
    }


def compute_distances(landmarks: np.ndarray, relative: bool) -> np.ndarray:
    """Return the distances (photos, 3) between the eyebrows, the eyes, and the nose and lips.

    `landmarks` is complex (photos, 68). The unit is the face width if `relative`, else pixels.
    """
    distances = np.abs(
        [
            landmarks[:, 19] - landmarks[:, 24],
            landmarks[:, 36:42].mean(axis=1) - landmarks[:, 42:48].mean(axis=1),
            landmarks[:, 33] - landmarks[:, 51],
        ]
    )
    face_width = np.maximum(np.abs(landmarks[:, 0] - landmarks[:, 16]), 1)
    return (distances / face_width if relative else distances).T


def _decode_image(path: Path) -> tuple[np.ndarray, float] | ExclusionReason:
    """Return the upright 8-bit greyscale image, and the ratio of its original to decoded size."""
    from PIL import Image

    if path.stat().st_size > MAX_BYTES:
        return ExclusionReason.PHOTO_OVER_THE_LIMIT_OF_120_MEGAPIXELS
    try:
        # Pillow warns below MAX_PIXELS and raises above it. It reads only the header here.
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as header,
        ):
            width, height = header.size
            has_high_bit_depth = header.mode.startswith("I")
    except Image.DecompressionBombError:
        return ExclusionReason.PHOTO_OVER_THE_LIMIT_OF_120_MEGAPIXELS
    except (OSError, ValueError):
        return ExclusionReason.UNREADABLE_PHOTO
    if width * height > MAX_PIXELS:
        return ExclusionReason.PHOTO_OVER_THE_LIMIT_OF_120_MEGAPIXELS
    modes_by_factor = {
        8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
        4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
        2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    }
    max_factor = min(max(width, height) / MIN_DECODED_SIZE, width, height)
    modes = (mode for factor, mode in modes_by_factor.items() if factor <= max_factor)
    flags = next(modes, cv2.IMREAD_GRAYSCALE) | cv2.IMREAD_ANYDEPTH * has_high_bit_depth
    image = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if image is None:
        return ExclusionReason.UNREADABLE_PHOTO
    if has_high_bit_depth:  # 16-bit files often use only 10 or 12 of their bits
        image = (image // 2 ** max(int(image.max()).bit_length() - 8, 0)).astype(np.uint8)
    return image, max(width, height) / max(image.shape)


def _detect_landmarks(image: np.ndarray, model_path: str) -> np.ndarray | ExclusionReason:
    """Return the 68 landmarks x + iy of the only face in `image`, trying increasing sizes."""
    import dlib

    detector, predictor = _load_dlib_models(model_path)
    image_size, bounding_box = max(image.shape), None
    sizes = INITIAL_DETECTION_SIZE, min(image_size, 3 * INITIAL_DETECTION_SIZE), 2 * image_size
    for detection_size in sorted({min(size, 2 * image_size, MAX_DETECTION_SIZE) for size in sizes}):
        scale = detection_size / image_size
        shape = np.maximum(np.round(np.multiply(image.shape[::-1], scale)), 1).astype(int).tolist()
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        faces = detector(cv2.resize(image, shape, interpolation=interpolation))
        if len(faces) > 1:
            return ExclusionReason.SEVERAL_FACES
        if faces:
            edges = faces[0].left(), faces[0].top(), faces[0].right(), faces[0].bottom()
            bounding_box = [round(edge / scale) for edge in edges]
            if bounding_box[2] - bounding_box[0] >= MIN_SINGLE_FACE_FRACTION * image_size:
                break
    if bounding_box is None:
        return ExclusionReason.NO_FACE
    points = predictor(image, dlib.rectangle(*bounding_box)).parts()
    return np.array([complex(point.x, point.y) for point in points])


@cache
def _load_dlib_models(model_path: str) -> tuple[Any, Any]:
    """Return the face detector and the landmark predictor."""
    import dlib

    try:
        return dlib.get_frontal_face_detector(), dlib.shape_predictor(model_path)
    except RuntimeError:
        raise FedasdError(
            f"{model_path}: not a dlib landmark model. Decompress it, or run "
            "`fedasd fetch landmarks`."
        ) from None


def _read_landmarks(path: Path) -> np.ndarray:
    try:
        tokens = path.read_text().partition("{")[2].partition("}")[0].split()
        return np.array(tokens, float).reshape(68, 2) @ [1, 1j]
    except ValueError:
        raise FedasdError(
            f"{path}: expected 68 landmarks in the 300-W format. Correct or remove the file."
        ) from None


def _align_face(image: np.ndarray, landmarks: np.ndarray, size: int) -> np.ndarray:
    """Warp the face onto `ALIGNMENT_TEMPLATE` with a least-squares similarity transform.

    The output's side is the multiple of `size` that preserves the resolution, up to 16 times.
    """
    anchors = np.array([landmarks[36:42].mean(), landmarks[42:48].mean(), landmarks[48:68].mean()])
    # Multiplication by the complex `factor` rotates and scales.
    factor, offset = np.linalg.lstsq(np.column_stack([ALIGNMENT_TEMPLATE, np.ones(3)]), anchors)[0]
    output_size = size * int(np.clip(np.ceil(abs(factor) / size), 1, 16))
    factor /= output_size
    inverse_transform = np.array(
        [[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]]
    )
    return cv2.warpAffine(
        image,
        inverse_transform,
        (output_size, output_size),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
