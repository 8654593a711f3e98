"""WebShop (Yao et al., 2022): find and buy the product that an instruction describes."""

from skillforge_envs.webshop.environment import WebShop

__all__ = ["WebShop"]
