"""The prompts that a head is measured on. None is made from the training seeds."""

_MINUTES = (
    "The allotment committee met on Tuesday. Water bills have doubled since spring, mostly because "
    "of a leaking standpipe by the north gate. Marta got two quotes for the repair, of 340 and 520 "
    "pounds. The waiting list has 41 names, so plots left untended for a season will be halved. "
    "The autumn seed swap moves to the village hall, as the shed roof is not safe."
)
_NOTICE = (
    "From 3 March the night ferry to Skarvoy will leave at 21:40 and no longer call at Lindholm. "
    "Foot passengers must check in twenty minutes early, and vehicles forty. Cabins that were "
    "booked before the change can be cancelled for a full refund until the end of February."
)
_FUNCTION = (
    "def late_fee(days, rate=0.25):\n    fee = 0\n    for day in range(1, days):\n"
    "        fee += rate\n    return fee"
)
_TRACEBACK = (
    'File "invoices/export.py", line 58, in build_row\n'
    "    total = order['net'] + order['vat']\nKeyError: 'vat'"
)

# By kind.
PROMPTS = {
    "chat": (
        "Our upstairs neighbour practises drums at midnight. Any way to raise it without a row?",
        "rainy saturday, two bored kids, no car. ideas?",
        "Just back from my first pottery class and everything I made collapsed. Is that normal?",
        "Between a second-hand bicycle and a bus pass, which makes more sense for a student?",
    ),
    "explanation": (
        "Onions make people cry. Walk me through the chemistry behind that.",
        "Never understood how a lock on a canal lifts a boat. Could you clear it up?",
        "In plain terms, what did the printing press change for ordinary Europeans?",
        "Noise-cancelling headphones seem like magic to me. What's going on inside them?",
    ),
    "writing": (
        "A lighthouse keeper finds a door that was not there yesterday. Continue from there.",
        "Please put together a polite note asking our landlord to mend the boiler before winter.",
        "We need a toast for a colleague who is retiring after thirty years as a school librarian.",
        "Four short verses on the last tram of the night, please.",
    ),
    "code": (
        "Need Python for turning a Roman numeral such as XLII into an integer.",
        "Using JavaScript, debounce a search box so that it fires 300 ms after the last key.",
        "Tables: loans(book_id, member_id, due) and members(id, name). SQL for who is overdue?",
        f"late_fee(3) should be 0.75 but gives 0.5. Correct it.\n\n{_FUNCTION}",
    ),
    "summary": (
        f"{_MINUTES}\n\nBoil these minutes down for a member who missed the meeting.",
        f"A traveller asks what has changed. Answer from this notice.\n\n{_NOTICE}",
        f"Pull out every action that someone has to take:\n{_MINUTES}",
        f"{_NOTICE}\n\nSay the same thing in a warm, casual voice.",
    ),
    "agent": (
        f"The nightly job crashed.\n\n{_TRACEBACK}\n\nDiagnose it and propose a patch.",
        "The disk on our build machine is 98% full. Lay out the commands you would run, in order.",
        "Ticket 4417: the checkout page times out for carts of over 50 items. Split this up.",
        "Produce a GitHub Actions workflow which lints and tests a Node package on each push.",
    ),
}
