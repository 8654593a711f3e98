# Procedures for BFCL's vehicle API, written by a large model from the training tasks. They are a control: what the
# policy gains from skills that are right.
- name: Start the engine
  principle: >-
    First call lockDoors(unlock=false, door=["driver", "passenger", "rear_left", "rear_right"]).
    Then call pressBrakePedal(pedalPosition=1.0). Then call startEngine(ignitionMode="START").
  examples: [Start the engine., Secure the doors and turn on the ignition., Get the car running for our trip.]
- name: Refuel and start
  principle: >-
    First call fillFuelTank. Then call lockDoors(unlock=false, door=["driver", "passenger", "rear_left", "rear_right"]).
    Then call pressBrakePedal(pedalPosition=1.0). Then call startEngine(ignitionMode="START").
  examples: [Put 20 gallons in the tank and then start the engine.]
- name: Distance between cities
  principle: >-
    First call get_zipcode_based_on_city with the first city. Then call get_zipcode_based_on_city with the second city.
    Then call estimate_distance with the two zipcodes, which are numbers.
  examples: [How far is it from one town to the other?, Estimate the distance between the two cities.]
- name: Low tires
  principle: First call check_tire_pressure. Then call find_nearest_tire_shop.
  examples: ["Check the tire pressure, and if it is low, tell me where the nearest tire shop is."]
- name: Drive to a tire shop
  principle: First call find_nearest_tire_shop. Then call set_navigation with that shopLocation.
  examples: [Find the nearest tire shop and set the navigation to it.]
- name: Navigation
  principle: Call set_navigation with the address.
  examples: [Set the GPS to this address.]
- name: Litres to gallons
  principle: Call liter_to_gallon with the liters.
  examples: [How much is 40 liters in gallons?]
- name: Gallons to litres
  principle: Call gallon_to_liter with the gallons.
  examples: [I have 12 gallons. What is that in liters?]
- name: Range
  principle: Call estimate_drive_feasibility_by_mileage with the distance.
  examples: [Can I drive that far on the fuel that I have?]
- name: Refuel
  principle: Call fillFuelTank with the gallons to add. The tank holds 50.
  examples: [Fill up the tank., Add 15 gallons of fuel.]
