# Seed skills for ALFWorld, written by a language model. A skill with no scope is general.
skills:
  - id: copy-the-action
    name: Copy the action exactly
    principle: Choose one of the admissible actions and keep its wording and numbers, such as "go to shelf 2".
    when_to_apply: Every turn.
  - id: likely-places-first
    name: Search likely places first
    principle: Go to open surfaces where the object belongs, such as countertops, tables and shelves, before trying cabinets and drawers.
    when_to_apply: The object has not been seen yet.
  - id: visit-once
    name: Visit each place once
    principle: If a place does not hold the object, go to one you have not visited.
    when_to_apply: While searching.
  - id: open-closed-places
    name: Open what is closed
    principle: Open a closed receptacle to see inside it or to move something into it. Closing it again is never needed.
    when_to_apply: The observation says that it is closed.
  - id: take-on-sight
    name: Take it on sight
    principle: When you see the object that the task names, take it before going anywhere else.
    when_to_apply: The object is here and your hands are empty.
  - id: exact-kind
    name: Match the name exactly
    principle: A cup is not a mug, a pan is not a pot, and a pen is not a pencil. Leave lookalikes.
    when_to_apply: Before taking an object.
  - id: one-at-a-time
    name: Free your hands
    principle: You hold one object at a time. Move a wrong one to a nearby receptacle, then take the right one.
    when_to_apply: The object is in sight but no take action is offered.
  - id: nothing-happens
    name: Change a failed action
    principle: Do not repeat an action that did nothing. Go to the place, open it, or take the object first.
    when_to_apply: The observation is "Nothing happens."
  - id: spend-turns-well
    name: Do not stall
    principle: Look, examine and inventory change nothing. Arriving at a place already shows what is there.
    when_to_apply: You are unsure what to do next.

  - id: fetch-then-deliver
    name: Fetch, then deliver
    principle: Find and take the object, go to the receptacle that the task names, and move the object there.
    when_to_apply: The task is to put an object somewhere.
    scope: [pick_and_place]
  - id: two-trips
    name: Make two trips
    principle: Deliver the first object, then fetch another. Go back first to any place where you saw a second one.
    when_to_apply: The task asks for two objects.
    scope: [pick_and_place]
  - id: same-receptacle
    name: Use one receptacle for both
    principle: Move the second object to the same numbered receptacle as the first, and never take the first back.
    when_to_apply: One of two objects has been delivered.
    scope: [pick_and_place]

  - id: object-then-lamp
    name: Object first, lamp second
    principle: Take the object, go to where the desklamp stands, and use the desklamp while still holding the object.
    when_to_apply: The task is to look at or examine something with a lamp.
    scope: [look_at_obj_in_light]
  - id: find-the-lamp
    name: Lamps stand on furniture
    principle: The desklamp cannot be taken. Find it on a desk, sidetable, dresser or shelf.
    when_to_apply: You hold the object and have not seen the lamp.
    scope: [look_at_obj_in_light]
  - id: use-not-examine
    name: Use the lamp
    principle: Examining the object does not finish the task. Use the desklamp, and do not put the object down.
    when_to_apply: You hold the object and the lamp is here.
    scope: [look_at_obj_in_light]

  - id: clean-at-sinkbasin
    name: Clean at the sinkbasin
    principle: Carry the object to a sinkbasin and clean it with the sinkbasin while holding it.
    when_to_apply: You hold the object and have not cleaned it.
    scope: [clean]
  - id: always-clean
    name: Nothing starts clean
    principle: Clean the object yourself, even if you found it in the sinkbasin or at its destination.
    when_to_apply: You have just found the object.
    scope: [clean]
  - id: deliver-after-cleaning
    name: Clean once, then deliver
    principle: After cleaning you still hold the object. Go to the target receptacle and move it there.
    when_to_apply: You have cleaned the object.
    scope: [clean]

  - id: heat-with-microwave
    name: Heat with the microwave
    principle: Carry the object to the microwave and heat it with the microwave. Do not open it or move the object inside.
    when_to_apply: The task says heat or hot, and you hold the object.
    scope: [heat]
  - id: no-stove
    name: Only the microwave heats
    principle: Stoveburners, toasters and coffeemachines heat nothing. Go to them only to search or deliver.
    when_to_apply: Choosing where to heat.
    scope: [heat]
  - id: deliver-after-heating
    name: Heat once, then deliver
    principle: After heating you still hold the object. Go to the target receptacle and move it there.
    when_to_apply: You have heated the object.
    scope: [heat]

  - id: cool-with-fridge
    name: Cool with the fridge
    principle: Carry the object to the fridge and cool it with the fridge. Do not open it or move the object inside.
    when_to_apply: The task says cool, and you hold the object.
    scope: [cool]
  - id: always-cool
    name: Nothing starts cool
    principle: An object found in the fridge is not cool yet. Take it, then cool it with the fridge.
    when_to_apply: You find the object in the fridge.
    scope: [cool]
  - id: deliver-after-cooling
    name: Cool once, then deliver
    principle: After cooling you still hold the object. Go to the target receptacle and move it there.
    when_to_apply: You have cooled the object.
    scope: [cool]

  - id: where-food-is
    name: Where kitchen things are
    principle: Seek food on countertops and diningtables, then in the fridge, sinkbasin, microwave and garbagecan. Seek dishes in cabinets too.
    when_to_apply: Searching a kitchen.
    scope: [heat, cool, clean]
