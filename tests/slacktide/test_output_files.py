import pytest

from slacktide._formats.output_files import output_path


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("/{job}/{stage}-{task}{0}{env}{", "/7/map-3{0}{env}{"),
        ("/{node}/try-{attempt}", "/n1/try-2"),
        ("/{job}{task:10}.{attempt:02}", "/70000000003.02"),
        ("/{{}job}", "/{job}"),
    ],
)
def test_only_the_placeholders_of_an_output_path_are_replaced(pattern, path):
    assert output_path(pattern, job=7, stage="map", task=3, attempt=2, node="n1") == path
