"""What the agent reads: the original's `text` pages, or compact ones for small models."""

from jinja2.utils import htmlsafe_json_dumps

from skillforge_envs.webshop.visit import BUY, DETAILS, Visit

TITLE_WORDS = 6
DETAIL_WORDS = 60

# The original's receipt is a form for its crowd workers, left almost blank. The misspelling is its own.
_RECEIPT = (
    "Thank you for shopping with us!|Your code:|None|(Paste it in your MTurk interface.)|Purchased|asin|"
    "{asin}|options|{options}|attrs|None|category|None|query|None|product category|None|Target|asin|"
    "options|attrs|price upper|instuction text|category|product category|query|Goal|None|Reward|"
    "Your score (min 0.0, max 1.0)|{score}|Reward Details|None"
).replace("|", " [SEP] ")


def original_page(visit: Visit, instruction: str, score: float) -> str:
    if visit.page == "done":
        options = htmlsafe_json_dumps(visit.chosen, sort_keys=True)
        return _RECEIPT.format(asin=visit.product.asin, options=options, score=score)
    fields = ["Instruction:", instruction, *visit.navigation]
    if visit.page == "start":
        fields.insert(0, "WebShop")
    elif visit.page == "results":
        fields.insert(3, f"Page {visit.number} (Total results: {len(visit.hits)})")
        for product in visit.listed:
            fields += [product.asin, product.title, product.price_tag]
    elif visit.page == "item":
        for name, values in visit.product.options.items():
            fields += [name, *values]
        fields += [visit.product.title, f"Price: {visit.product.price_tag}", "Rating: N.A.", *DETAILS, BUY]
    else:
        fields += _details(visit)
    # An HTML parser keeps a run of spaces as an empty field, and drops one with a line break.
    return " [SEP] ".join(text.strip() for text in fields if text.strip() or (text and "\n" not in text))


def compact_page(visit: Visit, instruction: str, score: float) -> str:
    """Leaves out what the task and the list of actions already say."""
    if visit.page == "start":
        return "Search page."
    if visit.page == "results":
        lines = [
            f"{product.asin.lower()} {_cut(product.title, TITLE_WORDS)} {_rough_price(product.listed_prices)}"
            for product in visit.listed
        ]
        return "\n".join([f"Results, page {visit.number}:", *(lines or ["None."])])
    product = visit.product
    if visit.page == "item":
        # As on the original's page, the chosen values are not shown. A small model would click them again.
        left = ", then ".join(name for name in sorted(product.options) if name not in visit.chosen)
        heading = f"{_cut(product.title, TITLE_WORDS)} {_rough_price(product.listed_prices)}"
        return f"{heading}\nStill to choose: {left}" if left else f"{heading}\nNo option is open."
    if visit.page == "detail":
        return f"{visit.detail}: {_cut(' '.join(_details(visit)), DETAIL_WORDS) or 'none.'}"
    return f"Bought {product.asin.lower()}. Score: {score:.2f}"


def _details(visit: Visit) -> list[str]:
    bullets = [f" {bullet}" for bullet in visit.product.bullets]
    return {"Description": [visit.product.description], "Features": bullets}.get(visit.detail, [])


def _cut(text: str, words: int) -> str:
    return " ".join(text.split()[:words])


def _rough_price(prices: list[float]) -> str:
    # Limits are whole tens, so dropping the cents keeps a price on its side of one.
    return "$" + "-".join(str(int(price)) for price in prices)
