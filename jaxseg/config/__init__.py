"""An experiment's settings. A config file assigns a `Config` to `config`."""

from jaxseg.config.loading import SHIPPED, adjust, find, load
from jaxseg.config.schema import MACHINE, Config, Locator

__all__ = ["MACHINE", "SHIPPED", "Config", "Locator", "adjust", "find", "load"]
