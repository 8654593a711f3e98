# The demo's seed bank. Like any that a model or a person writes, it is not all correct.
skills:
  - id: harbour-1
    name: Harbour route 1
    principle: Use cloth, boat and desk.
    when_to_apply: Deliveries in this district.
    scope: [harbour]
  - id: harbour-2
    name: Harbour route 2
    principle: Use paper, van and gate.
    when_to_apply: Deliveries in this district.
    scope: [harbour]
  - id: hills-1
    name: Hills route 1
    principle: Use straw, bike and gate.
    when_to_apply: Deliveries in this district.
    scope: [hills]
  - id: hills-2
    name: Hills route 2
    principle: Use foam, train and door.
    when_to_apply: Deliveries in this district.
    scope: [hills]
  - id: market-1
    name: Market route 1
    principle: Use cloth, boat and shed.
    when_to_apply: Deliveries in this district.
    scope: [market]
  - id: market-2
    name: Market route 2
    principle: Use paper, bike and door.
    when_to_apply: Deliveries in this district.
    scope: [market]
  - id: campus-1
    name: Campus route 1
    principle: Use straw, bike and gate.
    when_to_apply: Deliveries in this district.
    scope: [campus]
  - id: campus-2
    name: Campus route 2
    principle: Use paper, train and desk.
    when_to_apply: Deliveries in this district.
    scope: [campus]
  - id: farms-1
    name: Farms route 1
    principle: Use straw, train and shed.
    when_to_apply: Deliveries in this district.
    scope: [farms]
  - id: farms-2
    name: Farms route 2
    principle: Use straw, van and shed.
    when_to_apply: Deliveries in this district.
    scope: [farms]
  - id: island-1
    name: Island route 1
    principle: Use foam, boat and desk.
    when_to_apply: Deliveries in this district.
    scope: [island]
  - id: island-2
    name: Island route 2
    principle: Use cloth, train and door.
    when_to_apply: Deliveries in this district.
    scope: [island]
  - id: suburbs-1
    name: Suburbs route 1
    principle: Use foam, bike and desk.
    when_to_apply: Deliveries in this district.
    scope: [suburbs]
  - id: suburbs-2
    name: Suburbs route 2
    principle: Use paper, van and shed.
    when_to_apply: Deliveries in this district.
    scope: [suburbs]
  - id: old_town-1
    name: Old town route 1
    principle: Use straw, bike and door.
    when_to_apply: Deliveries in this district.
    scope: [old_town]
  - id: old_town-2
    name: Old town route 2
    principle: Use paper, boat and shed.
    when_to_apply: Deliveries in this district.
    scope: [old_town]
