"""This module tells the two kinds of image apart: a name in a registry, and an Apptainer file."""


def is_image_file(image: str) -> bool:
    return image.startswith("/")
