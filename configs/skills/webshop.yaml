# Seed skills for WebShop, model-written. A skill without a scope is general.
skills:
  - id: specific-search
    name: Search with the details
    principle: Search with the product type, its features and the wanted colour and size. Leave out the price.
    when_to_apply: On the search page.
  - id: match-type
    name: Match the product type first
    principle: Open the first result whose title names the kind of product asked for. The wrong kind earns almost nothing.
    when_to_apply: On a results page.
  - id: check-price
    name: Check the price before opening
    principle: Skip results whose lowest price is above the limit.
    when_to_apply: On a results page, when the task sets a price.
  - id: choose-options
    name: Choose every option
    principle: Click one value for each option that the task names. Only then click buy now.
    when_to_apply: On a product page with options.
  - id: exact-value
    name: Click the exact value
    principle: Among similar option values, click the one spelled exactly as in the task.
    when_to_apply: When several values look alike.
  - id: click-once
    name: Click each option once
    principle: A chosen value stays chosen even if the page looks the same. Go on to the next option.
    when_to_apply: After clicking an option.
  - id: missing-option
    name: Leave when the option is missing
    principle: If the wanted colour or size is not offered, click < prev and open the next likely result.
    when_to_apply: Early in the episode, on a product page.
  - id: reword
    name: Reword rather than page on
    principle: If no title fits, go back to search and use the task's rarest words. Later pages seldom help.
    when_to_apply: When the first results page has nothing suitable.
  - id: buy-in-time
    name: Always buy something
    principle: A near match earns part of the score, and no purchase earns none. Buy before the turns run out.
    when_to_apply: When few turns remain.
  - id: choose-again
    name: Choose again after leaving
    principle: Going back to the results clears your choices. Click the options again when you reopen a product.
    when_to_apply: On returning to a product.
  - id: wearer
    name: Match wearer and garment
    principle: Check that the title has the right wearer and garment before comparing fabric or fit.
    when_to_apply: When results mix men's, women's and children's clothes.
    scope: [apparel]
  - id: fit-type
    name: Treat fit as an option
    principle: Fit type is chosen apart from size and colour. Click all three when the task gives them.
    when_to_apply: When clothing comes in several fits.
    scope: [apparel]
  - id: shoe-size
    name: Match size and width
    principle: Click the shoe size with the same number and width. Half sizes and wide sizes are separate values.
    when_to_apply: When choosing a shoe size.
    scope: [footwear]
  - id: sole
    name: Look up the sole
    principle: Sole and heel materials are seldom in the title. Open features once to check them.
    when_to_apply: When unsure between two pairs of shoes.
    scope: [footwear]
  - id: dimensions
    name: Match both dimensions
    principle: Pick the size whose width, length and unit all agree with the task.
    when_to_apply: For rugs, curtains, covers and furniture.
    scope: [home_decor]
  - id: patterns
    name: Find patterns under colour
    principle: Designs and finishes are usually listed as colour values. Open the product even if its title shows another.
    when_to_apply: When the task names a pattern or finish.
    scope: [home_decor]
  - id: device
    name: Tell device from accessory
    principle: A case or cable often carries a device's name. Check which of them the title is selling.
    when_to_apply: When results mix devices and accessories.
    scope: [electronics]
  - id: material
    name: Search by material and style
    principle: Put the material and style in the search, since titles of small accessories differ in little else.
    when_to_apply: For bags, belts, hats and jewellery.
    scope: [accessories]
  - id: ingredients
    name: Search by ingredient and purpose
    principle: Search for the named ingredient with the skin or hair need. Check features if the title omits them.
    when_to_apply: For care products.
    scope: [beauty_health]
  - id: pack
    name: Match flavour and pack
    principle: Flavour and pack size are separate options. Click both, and keep dietary words in the search.
    when_to_apply: For food and drink.
    scope: [other]
