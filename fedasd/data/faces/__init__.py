"""Discovery of photo files, and detection and alignment of the faces in them."""
