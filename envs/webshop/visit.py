"""One shopper's way through the site: where they are, what they can click, and where that leads."""

from dataclasses import dataclass, field, replace
from typing import Literal

from skillforge_envs.webshop.catalogue import Catalogue
from skillforge_envs.webshop.products import Product

PAGE_SIZE = 10
BACK, PREVIOUS, NEXT, BUY = "Back to Search", "< Prev", "Next >", "Buy Now"
DETAILS = ("Description", "Features", "Reviews")


@dataclass(frozen=True)
class Visit:
    page: Literal["start", "results", "item", "detail", "done"] = "start"
    hits: tuple[int, ...] = ()
    """The catalogue positions of all that the last search found."""
    number: int = 1
    listed: tuple[Product, ...] = ()
    """The products on results page `number`."""
    opened: int = 0
    detail: str = ""
    chosen: dict[str, str] = field(default_factory=dict)

    @property
    def product(self) -> Product:
        return self.listed[self.opened]

    @property
    def navigation(self) -> list[str]:
        """The buttons at the top of the page. Next is offered even past the last result."""
        if self.page == "results":
            return [BACK, NEXT] if self.number == 1 else [BACK, PREVIOUS, NEXT]
        return {"start": ["Search"], "done": []}.get(self.page, [BACK, PREVIOUS])

    @property
    def clickables(self) -> list[str]:
        labels = self.navigation
        if self.page == "results":
            labels += [product.asin for product in self.listed]
        elif self.page == "item":
            labels += [
                *DETAILS,
                BUY,
                *(value for values in self.product.options.values() for value in values),
            ]
        return list(dict.fromkeys(label.lower() for label in labels))

    def after(self, action: str, catalogue: Catalogue) -> "Visit":
        """An action that is malformed or not on offer changes nothing."""
        verb, _, argument = action.strip().partition("\n")[0].rpartition("]")[0].rpartition("[")
        label = argument.lower()
        if verb == "search" and label:
            return _results(tuple(catalogue.search(label)), 1, catalogue)
        if verb == "click" and label and label != "search" and label in self.clickables:
            return self._click(label, catalogue)
        return self

    def _click(self, label: str, catalogue: Catalogue) -> "Visit":
        if label == BACK.lower():
            return Visit()
        if self.page == "detail":
            return replace(self, page="item")
        if self.page == "results":
            if turn := {NEXT.lower(): 1, PREVIOUS.lower(): -1}.get(label):
                return _results(self.hits, self.number + turn, catalogue)
            return replace(
                self, page="item", opened=[product.asin.lower() for product in self.listed].index(label)
            )
        if label == PREVIOUS.lower():
            return replace(self, page="results", chosen={})
        if label == BUY.lower():
            return replace(self, page="done")
        if label.title() in DETAILS:
            return replace(self, page="detail", detail=label.title())
        # Where two options offer the same value, the original sets the later one.
        names = [name for name, values in self.product.options.items() if label in values]
        return replace(self, chosen=self.chosen | {names[-1]: label})


def _results(hits: tuple[int, ...], number: int, catalogue: Catalogue) -> Visit:
    positions = hits[(number - 1) * PAGE_SIZE : number * PAGE_SIZE]
    return Visit("results", hits, number, tuple(catalogue[position] for position in positions))
