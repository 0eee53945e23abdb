"""The jobs that the tests of streams, graphs, threads and memory share are what they are called."""

import pytest

from support import each, on
from support.jobs import JOBS

pytestmark = pytest.mark.usefixtures("without_hopper_or_direct")


@each("job", JOBS)
@on("auto")
def test_each_job_takes_its_route(backend, job):
    JOBS[job].prepare(backend).check_route()
