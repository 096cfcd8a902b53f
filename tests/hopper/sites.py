"""Sites for the Hopper kernels, and their problems for a card that need not be there."""

from tests.lowerings.harness import BF16, CARDS, Driver, Site, check
from tests.lowerings.variants import VARIANTS


def make_site(name, device="cpu", batch=(2, 3), queries=333, keys=400, width=64, dtype=BF16, **sizes):
    return VARIANTS[name](Site.random(device, batch, queries, keys, width, dtype, **sizes))


def problems(site, card=CARDS[90], **options):
    """The forward and the backward."""
    return site.problem("forward", card, **options), site.problem("backward", card, **options)


def check_on_hopper(site):
    """Against float64, with every pass on a Hopper kernel. Returns the driver."""
    driver = Driver(only="hopper")
    check(site, driver=driver)
    ran = {part for part, name in driver.chosen().items() if name.startswith("hopper")}
    assert ran == ({"forward", "backward"} if site.describe().needs_grad else {"forward"})
    return driver
