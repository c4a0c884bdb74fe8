"""An experiment's settings. A config file assigns a `Config` to `config`."""

from jaxseg.config.loading import SHIPPED, adjust, find, fingerprint, load
from jaxseg.config.schema import Config, Locator

__all__ = ["SHIPPED", "Config", "Locator", "adjust", "find", "fingerprint", "load"]
