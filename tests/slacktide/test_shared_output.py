import pytest

from slacktide import JobSpec, StageSpec
from slacktide._formats.job_rules import check_job
from slacktide.errors import InvalidInput


def check(first, second):
    stages = [
        StageSpec(name=name, command=["true"], **fields)
        for name, fields in (("a", first), ("b", second))
    ]
    return [stage.name for stage in check_job(JobSpec(stages=stages))]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"stdout": "/log"}, {"stdout": "/log"}),
        ({"stdout": "/log"}, {"stderr": "/log"}),
        ({"stdout": "/log"}, {"stdout": "/log", "append": True}),
        ({"stdout": "/{stage}"}, {"stdout": "/a"}),
        ({"stdout": "/{task}", "array": "1-2"}, {"stdout": "/{task}", "array": "1-2"}),
        ({"stdout": "/{task}", "array": "1,5-9"}, {"stdout": "/{task}", "array": "3,9"}),
        ({"stdout": "/{task}", "array": "4-5"}, {"stdout": "/{task}", "after_each": ["a"]}),
    ],
)
def test_stages_that_would_erase_each_others_output_are_refused(first, second):
    with pytest.raises(InvalidInput, match=r"stages '[ab]' and '[ab]' would .* put \{stage\} in"):
        check(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"stdout": "/{stage}", "stderr": "/{stage}"},) * 2,
        ({"stdout": "/log", "append": True},) * 2,
        ({"stdout": "/{task}", "array": "1-2"}, {"stdout": "/{task}", "array": "3-4"}),
        ({"stdout": "/dev/null", "stderr": "/dev/stderr", "array": "1-2"},) * 2,
        ({"stdout": "/dev/fd/1", "stderr": "/proc/self/fd/2", "array": "1-2"},) * 2,
    ],
)
def test_stages_may_share_a_path_where_nothing_is_erased(first, second):
    assert check(first, second) == ["a", "b"]
