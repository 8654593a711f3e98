# Seed skills for Search QA, model-written. A skill without a scope is general.
skills:
  - id: search-first
    name: Search before answering
    principle: Search at least once, even when you think you know the answer.
    when_to_apply: On the first turn.
  - id: keep-names
    name: Keep names in the query
    principle: Put the question's names and titles in the query, spelled as given, with a word for the fact wanted.
    when_to_apply: When writing a query.
  - id: bare-answer
    name: Give the answer alone
    principle: Answer with only the name, date or number. Any extra word makes it wrong.
    when_to_apply: When answering.
  - id: copy
    name: Copy from the passage
    principle: Spell the answer as the passage does.
    when_to_apply: When a passage states the answer.
  - id: answer-kind
    name: Answer the kind asked for
    principle: Who needs a person, where a place, when a date. Do not repeat the question's own subject.
    when_to_apply: When a passage offers several candidates.
  - id: new-words
    name: Never repeat a query
    principle: The same query gives the same passages. Change the words, or search for one name alone.
    when_to_apply: When the passages do not help.
  - id: stop
    name: Stop when you have it
    principle: Answer as soon as a passage states the fact.
    when_to_apply: After each search.
  - id: last-turn
    name: Keep a turn for answering
    principle: After three searches, give your best guess. No answer is always wrong.
    when_to_apply: On the last turn.
  - id: read-all
    name: Read every passage
    principle: The answer is often in the second or third passage, under another title.
    when_to_apply: When the first passage lacks the fact.
    scope: [direct_retrieval]
  - id: precision
    name: Match the precision
    principle: Give only the year when asked for a year. For when, give the date as the passage states it.
    when_to_apply: For dates.
    scope: [direct_retrieval]
  - id: rare-clue
    name: Search the rarest clue
    principle: In a long quiz question, search for its most unusual phrase and drop the filler.
    when_to_apply: When the question describes rather than names.
    scope: [direct_retrieval]
  - id: subject-page
    name: Find the subject's own page
    principle: Search for the subject's name. Its opening sentence usually gives occupation, birthplace, author or genre.
    when_to_apply: For one fact about a named subject.
    scope: [entity_attribute_lookup]
  - id: namesakes
    name: Tell namesakes apart
    principle: Add the kind of thing, such as film, album or village, and check that the passage is about that one.
    when_to_apply: When several things share the name.
    scope: [entity_attribute_lookup]
  - id: one-value
    name: Give one value
    principle: If several occupations or genres are listed, answer with the first alone.
    when_to_apply: When the attribute has several values.
    scope: [entity_attribute_lookup]
  - id: inner-first
    name: Start from the inside
    principle: Find the unnamed person or thing first. Then search for its name with the fact finally asked for.
    when_to_apply: When the question reaches its subject through another.
    scope: [multi_hop_reasoning]
  - id: past-the-bridge
    name: Go past the link
    principle: The name that you found first is usually only a link. Reread the question before answering with it.
    when_to_apply: After the first search.
    scope: [multi_hop_reasoning]
  - id: one-hop
    name: Ask one thing a search
    principle: Use a short query for each missing fact, with the newest name that you have found.
    when_to_apply: When the whole question finds nothing useful.
    scope: [multi_hop_reasoning]
  - id: each-side
    name: Look up each side
    principle: Search for each of the two things separately, and note the same fact for both.
    when_to_apply: When comparing two things.
    scope: [comparison]
  - id: direction
    name: Mind the direction
    principle: An earlier birth year means older. Check whether the question wants the earlier or the later one.
    when_to_apply: When comparing dates or ages.
    scope: [comparison]
  - id: verdict
    name: Answer with the choice
    principle: Reply yes or no to a yes-or-no question. Otherwise name the chosen thing as the question spells it.
    when_to_apply: When answering a comparison.
    scope: [comparison]
