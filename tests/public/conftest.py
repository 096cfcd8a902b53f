import pytest

import inductor_ext
from inductor_ext.flags import FLAGS


@pytest.fixture(autouse=True)
def default_flags():
    yield
    for name in FLAGS:
        delattr(inductor_ext.config, name)
