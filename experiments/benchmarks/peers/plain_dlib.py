"""Detect landmarks in a directory of photos, following dlib's face_landmark_detection example."""

import json
import os
import sys
from pathlib import Path

import dlib

detector = dlib.get_frontal_face_detector()
predictor = dlib.shape_predictor(os.environ["FEDASD_LANDMARKS"])
has_face = []
for path in sorted(Path(sys.argv[1]).rglob("*.jpg")):
    image = dlib.load_rgb_image(str(path))
    has_face.append(bool([predictor(image, box) for box in detector(image, 1)]))
print("RESULT", json.dumps({"face_count": sum(has_face)}))
