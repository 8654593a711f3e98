# The seed bank of the roadworks demo. It is not all correct, and some of it goes out of date.
skills:
  - id: harbour-1
    name: Harbour advice 1
    principle: Use cloth, boat and desk.
    when_to_apply: Deliveries in this district.
    scope: [harbour]
  - id: harbour-2
    name: Harbour advice 2
    principle: Take the boat, with cloth, to the desk.
    when_to_apply: Deliveries in this district.
    scope: [harbour]
  - id: harbour-3
    name: Harbour advice 3
    principle: Use cloth, boat and gate.
    when_to_apply: Deliveries in this district.
    scope: [harbour]
  - id: harbour-4
    name: Harbour advice 4
    principle: Use paper, boat and desk.
    when_to_apply: Deliveries in this district.
    scope: [harbour]
  - id: hills-1
    name: Hills advice 1
    principle: Use straw, bike and gate.
    when_to_apply: Deliveries in this district.
    scope: [hills]
  - id: hills-2
    name: Hills advice 2
    principle: Use straw, bike and door.
    when_to_apply: Deliveries in this district.
    scope: [hills]
  - id: hills-3
    name: Hills advice 3
    principle: Use foam, train and gate.
    when_to_apply: Deliveries in this district.
    scope: [hills]
  - id: hills-4
    name: Hills advice 4
    principle: Handle each parcel with care.
    when_to_apply: Deliveries in this district.
    scope: [hills]
