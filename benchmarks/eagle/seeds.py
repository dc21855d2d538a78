"""The seeds of the training prompts. The model multiplies them, by finishing the user's words.

In a seed, `{topic}`, `{job}` and `{language}` are drawn from the lists here, `{word}` from the
model's vocabulary, and `{passage}` and `{code}` from its earlier replies. A seed that ends in "..."
is left for the model to finish.
"""


def _split(text: str) -> tuple[str, ...]:
    return tuple(" ".join(part.split()) for part in text.split("|"))


TOPICS = _split("""
photosynthesis | black holes | the immune system | plate tectonics | evolution | vaccines | DNA |
climate change | electricity | gravity | the solar system | chemical bonds | coral reefs | bees |
the human brain | sleep | nutrition | exercise | stress | meditation | diabetes | antibiotics |
the Roman Empire | ancient Egypt | the French Revolution | the Cold War | the Renaissance |
the Industrial Revolution | World War II | the Silk Road | democracy | human rights | elections |
inflation | interest rates | the stock market | taxes | saving for retirement | a monthly budget |
supply and demand | starting a small business | marketing | customer service | remote work |
a job interview | leadership | teamwork | time management | public speaking | negotiation |
learning a language | studying for exams | online education | raising children | friendship |
a wedding | moving to a new city | buying a house | gardening | baking bread | Italian food |
a vegetarian dinner | coffee | training a dog | cats | camping | a trip to Japan | Paris | Brazil |
India | Africa | the ocean | mountains | the weather | renewable energy | recycling |
electric cars | space travel | airplanes | bridges | architecture | painting | jazz |
playing the guitar | films | photography | Shakespeare | poetry | novels | grammar | mythology |
religion | ethics | free will | psychology | social media | privacy | journalism | the law |
football | chess | running | video games | fashion | probability | statistics | algebra | calculus |
geometry | prime numbers | fractions | machine learning | neural networks |
artificial intelligence | the internet | encryption | passwords | cloud computing | databases |
operating systems | computer memory | compilers | networks | HTTP | REST APIs | Git | Docker |
Linux | unit tests | recursion | hash tables | sorting algorithms | object-oriented programming |
threads and processes | caching | debugging | web design | smartphones
""")
JOBS = _split("""
sorts a list of numbers | finds the largest element in an array | checks if a number is prime |
computes a factorial | returns the nth Fibonacci number | reverses a string |
checks for a palindrome | counts the words in a text | removes duplicates from a list |
merges two sorted lists | does a binary search | reads a file line by line |
writes rows to a CSV file | parses JSON | downloads a web page | validates an email address |
converts temperatures | formats a date | computes the mean and the median |
multiplies two matrices | walks a binary tree | implements a stack | implements a queue |
reverses a linked list | finds the shortest path in a graph | plots a chart |
lists the files in a directory | connects to a database | handles a login request | retries a call |
generates a random password | groups records by a key | flattens a nested list | logs errors |
parses command-line arguments | manages a bank account | keeps a to-do list |
plays a guessing game | trains a classifier | filters a data frame | serves a simple API |
finds the greatest common divisor | counts the vowels in a string | sums the even numbers |
caches results | replaces text with a regex
""")
LANGUAGES = ("Python",) * 12 + _split(
    "JavaScript | JavaScript | TypeScript | Java | Java | C | C++ | C# | Go | Rust | Bash | Ruby"
)

_QUESTIONS = _split("""
What is... | What are the... | How do I... | How does... | How can... | Why do... | Why is... |
Who was... | When did... | Which... | Where... | Is it true that... | Can you explain... |
What is the difference between... | What would happen if... | Explain {topic}. |
Tell me about {topic}. | Explain {topic} to a child. | What should a beginner know about {topic}? |
Describe... | What are the pros and cons of {topic}? | Give me five facts about {topic}. |
Explain how... | I have a question about {topic}. What... |
I have a question about {topic}. How... | I'm reading about {topic}. Why... |
Compare {topic} and... | Why does {topic} matter? | Give a short history of {topic}. |
What does "{word}" mean? | Tell me about {word}. | Define {word}. | Explain how {word}... |
What is the role of {word} in... | How does {word}... | Describe the {word}... |
What are the main {word}... | List... | Give an overview of {word} and... | Discuss the {word}...
""")
_CHAT = _split("""
Hi!... | Hello, I... | Hey, can you... | I'm feeling... | I need advice. My... | I want to... |
I'm planning... | I'm trying to... | My friend... | What do you think about {topic}? | Should I... |
Give me some tips on {topic}. | Help me make a plan for... | Suggest some ideas for... |
Recommend... | Give me a recipe for... | What are the steps to... | I'm worried about {word}... |
I work in {word}... | Pretend that you are a... | What is the best way to... |
I am new to {topic}, and... | Can you help me...
""")
_WRITING = _split("""
Write a story about... | Write a short story that involves {word} and {word}. |
Write a poem about {word}. | Write an email to... | Write a letter to my... |
Write a paragraph about {topic}. | Write an essay on {word}... | Write a blog post about {topic}. |
Write a product description for... | Draft a speech about {topic}. | Write a dialogue between... |
Write a news report about {word}... | Create an outline for... | Write a... | Write a review of... |
Compose a message that... | Tell me a story in which a {word}... | Create a...
""")
_CODE = _split("""
Write a {language} function that {job}. | Write a {language} program that {job}. Explain it. |
Show me {language} code that {job}. | Write a {language} function that... |
Write a Python script to... | Write a {language} class for... | Implement... |
In {language}, how do I... | Write a SQL query that... |
Write a {language} function called {word}_... | Create a {language} class that manages {word}... |
Write an HTML page with... | What shell command... | I get this error in {language}:... |
Write a function that takes a list of {word}... | Given an array of integers,... |
Explain this code.\\n\\n{code} | Find the bug and fix it:\\n{code} |
Add comments to this:\\n\\n{code} | Write tests for the following code.\\n\\n{code} |
{code}\\n\\nRefactor this.
""")
_EDITING = _split("""
Summarize this text.\\n\\n{passage} | {passage}\\n\\nWhat are the key points? |
TL;DR please:\\n{passage} | Rewrite this more formally:\\n\\n{passage} |
Make this simpler: {passage} | Fix the grammar:\\n{passage} |
{passage}\\n\\nBased on the text above, what... | Turn this into bullet points.\\n\\n{passage} |
Extract the main facts as JSON.\\n\\n{passage} | Translate into French:... |
Rephrase this sentence:...
""")
_MATHS = _split("""
Solve... | Calculate the... | If a... | A store sells... | Find the value of... | A train... |
What is the probability... | Think step by step. There are... | How many...
""")
_AGENT = _split("""
The tests fail with this output:\\n\\n... | Here is the log of the server:\\n\\n... |
Write a commit message for... | Plan the steps to build a program that {job}. |
Return a JSON object that describes... | Write a YAML config for... |
The file main.py has:\\n{code}\\nChange it so that... | How do I install... |
You can call search(query) and read_file(path). Task:... | Review this change.\\n\\n{code} |
Our deployment is failing because... | Write a README for a project that {job}.
""")
# Each kind of request, and its weight.
REQUESTS = {_QUESTIONS: 30, _CHAT: 17, _WRITING: 15, _CODE: 20, _EDITING: 8, _MATHS: 4, _AGENT: 6}

FOLLOW_UPS = _split("""
... | ... | Can you... | What about... | Why... | Thanks. Now... |
Summarize that in two sentences. | Give me an example. | Make it shorter. |
Explain that step by step. | Rewrite it so that...
""")
SYSTEM_PROMPTS = _split("""
You are a helpful assistant. | You are an expert in {topic}. Answer clearly. | Be concise. |
You are a coding agent. You can read files, edit them and run commands. Say what you will do next. |
You are a friendly tutor. | You are a senior {language} developer. | You work in customer support.
""")
