"""llama-common's parser for a reply, as a tree that can be edited and written as a grammar."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from expertd.engine.llama import bridge
from expertd.engine.protocol.text import Json
from expertd.engine.text.grammar.lark import Lark, Symbols, characters, escaped, token

Path = tuple[int, ...]  # each node is a child of the one before
Written = dict[int, Callable[[], Symbols | None]]


class Node(NamedTuple):
    """As native/bridge/text/forms.cpp describes it."""

    kind: str
    text: str = ""
    children: Sequence[int] = ()
    least: int = 0  # or a token's id
    most: int = 0  # -1 is no limit


class Parser:
    def __init__(self, form: Json) -> None:
        self.nodes = [Node(*node) for node in form["nodes"]]
        self.root: int = form["root"]
        self._address = form["address"]
        self._edited: set[int] = set()
        self._added: dict[Node, int] = {}

    def save(self) -> None:
        """Makes the edits in the parser that reads replies."""
        if nodes := [(id, *self.nodes[id]) for id in self._edited]:
            bridge.call("parser_edit", self._address, size=len(self.nodes), nodes=nodes)

    def put(self, id: int, node: Node) -> None:
        self.nodes[id] = node
        self._edited.add(id)

    def add(self, kind: str, *children: int, text: str = "", least: int = 0, most: int = -1) -> int:
        if (node := Node(kind, text, children, least, most)) not in self._added:
            self._added[node] = len(self.nodes)
            self._edited.add(len(self.nodes))
            self.nodes.append(node)
        return self._added[node]

    def sequence(self, *parts: int | str) -> int:
        return self.add("sequence", *map(self._node, parts))

    def choice(self, *ways: int | str) -> int:
        return self.add("choice", *map(self._node, ways))

    def tag(self, name: str, *parts: int | str) -> int:
        return self.add("tag", self.sequence(*parts), text=name)

    def whole(self, name: str, *parts: int | str) -> int:
        """A tag that counts only once all of it has been read."""
        return self.add("atomic", self.tag(name, *parts))

    def _node(self, part: int | str) -> int:
        return self.add("literal", text=part) if isinstance(part, str) else part

    def has(self, id: int, kind: str, *texts: str) -> bool:
        return self.nodes[id].kind == kind and (not texts or self.nodes[id].text in texts)

    def walk(self, *roots: int) -> Iterator[Path]:
        """To each node that can be reached, once, in the order of the text."""
        seen = set()
        left: list[Path] = [(root,) for root in reversed(roots)]
        while left:
            if (path := left.pop())[-1] not in seen:
                seen.add(path[-1])
                yield path
                left += [(*path, child) for child in reversed(self.nodes[path[-1]].children)]

    def spellings(self, id: int) -> list[list[Node]]:
        """Of a delimiter, each as its literals and tokens."""
        node = self.nodes[id]
        if node.kind in ("literal", "token"):
            return [[node]]
        each = [self.spellings(child) for child in node.children]
        if node.kind == "choice":
            return list(itertools.chain(*each))
        return [list(itertools.chain(*parts)) for parts in itertools.product(*each)]


class Writer:
    """The grammar of what a parser reads. It cannot look ahead, so it may allow a little more."""

    def __init__(self, parser: Parser, lark: Lark, own: Written) -> None:
        """`own` has the nodes that are written in another way."""
        self.parser, self.lark, self._own = parser, lark, own

    def write(self, id: int) -> Symbols | None:
        return self.lark.once((self, id), self._own.get(id) or (lambda: self._write(self.parser.nodes[id])))

    def sequence(self, ids: Sequence[int]) -> Symbols | None:
        symbols: Symbols = ()
        for id in ids:
            if (part := self.write(id)) is None:
                return None
            symbols += part
        return symbols

    def _write(self, node: Node) -> Symbols | None:
        lark, most = self.lark, None if node.most < 0 else node.most
        match node.kind:
            case "literal" | "token":
                return self._fixed(node)
            case "sequence":
                return self.sequence(node.children)
            case "choice":
                return lark.any_of(map(self.write, node.children))
            case "repeat":
                if (part := self.write(node.children[0])) is None:
                    return None if node.least else ()
                return lark.repeat(part, node.least, most)
            case "space":
                return lark.space
            case "chars":
                return lark.repeat(lark.terminal("/" + node.text.replace("/", r"\/") + "/"), node.least, most)
            case "string":
                quote = escaped(node.text)
                return lark.terminal(rf"/([^\\{quote}]|\\([\\\/bfnrt{quote}]|u[0-9a-fA-F]{{4}}))*/")
            case "until":
                return self._until(node.children)
            case "through":
                closing = self.write(node.children[1])
                return closing and self._until(node.children[1:]) + closing
            case "and" | "not":
                return ()
            case "gbnf" if not node.text:  # the parser forgives it, and the grammar does not offer it
                return ()
        return self.write(node.children[0])

    def _fixed(self, node: Node) -> Symbols:
        return token(node.least) if node.kind == "token" else self.lark.literal(node.text)

    def _until(self, delimiters: Sequence[int]) -> Symbols:
        spellings = [parts for id in delimiters for parts in self.parser.spellings(id)]
        as_tokens = [sum(map(self._fixed, parts), ()) for parts in spellings]
        as_text = [characters("".join(part.text for part in parts)) for parts in spellings]
        return self.lark.until([*dict.fromkeys(filter(None, as_tokens + as_text))])
