"""The forms that `values` fills in. `$n` stands for an int, and so on; a capital is never of another type.

Nothing here may depend on an address, on a set's order or on the identity of an immutable value, or grow without
bound. So sets and default reprs appear only in `RESULTS`, which nothing reads again.
"""

from __future__ import annotations


def forms(text: str) -> list[str]:
    """Forms are parted by line ends and by two or more spaces. `\\n` is a line end inside one."""
    return [
        form.strip().replace("\\n", "\n ") for line in text.splitlines() for form in line.split("  ") if form.strip()
    ]


NAMES = {
    "n": forms("n  n  m  m  (0)  (1)  (2)  (-1)  (5)  GAIN  True  Level.HIGH  point.x"),
    "r": forms("r  r  (0.5)  (-2.0)  (0.0)  (-0.0)  (3.0)"),
    "b": forms("True  False  None"),
    "s": forms("text  text  'k'  'm'  ''  'b'  'é 1'  '12'"),
    "l": forms("xs  xs  ys  own  own  bag  []  [n, m]"),
    "t": forms("pair  ()  (n, m)  (1, 'b')  (r,)"),
    "d": forms("d  d  table  table  ordered  default  lookup  {}  vars(space)"),
    "q": forms("queue"),
    "o": forms("obj  obj  other  mine  slots  space  point"),
    "v": forms("p  p  p  row  point  obj.value  None  b'ab'"),
    "i": forms("xs  xs  ys  own  d  pair  queue  text  row  bag  feed  range(m)"),
    "k": forms("'k'  'm'  'a'  2  2.0  True  1  n  (1, 2)  pair  None  obj  Point(1, 2)  Level.LOW  int"),
    "f": forms("abs  add  bound  bool  operator.neg  obj.scaled  (lambda u: u)  (lambda u: -u)  own.count  d.get"),
    "K": forms("'k'  2  n  r  (1, m)  pair  obj  point  None"),
    "C": forms("0  1  2  3  (-1)  n"),
    "E": forms("group  group  {1, n}  frozenset({2})  set()  d.keys()"),
    "M": forms("xs  ys  own  d  table  obj  other  mine  None  bag  queue"),
    "A": forms("'value'  'extra'  'rate'  'held'  'once'  'x'"),
    "T": forms("int  (str, float)  list  dict  Thing  tuple  collections.abc.Sequence  collections.abc.Hashable"),
}

FORMS = {
    "n": forms("""
        $n + $n  $n - $n  $n * $C  $n // $n  $n % $n  $n & $n  $n | $n  $n ^ $n  $n >> $C  -$n  +$n  ~$n  abs($n)
        len($i)  int($r)  int($s)  round($r)  round($n, $C)  min($n, $n)  max($i)  min($i, key=$f, default=$n)  sum($i)
        sum($i, $n)  math.floor($r)  math.ceil($r)  math.trunc($r)  math.gcd($n, $n)  math.prod($t)  $n.bit_length()
        $l.count($a)  $l.index($a)  $t.index($a, $n)  $s.find($s)  operator.index($n)  bisect.bisect($l, $n)  $f($n)
        obj.scaled($n, plus=$n)  cached($K)  cached($n, scale=$C)  functools.reduce(operator.sub, $i)  $n.real
        $n if $b else $n  pow($C, $C, 5)  operator.countOf($i, $a)  int($b)  $q.index($a)  -$n // $n  max($n, $r)
    """),
    "r": forms("""
        $r + $n  $r * $r  $n / $n  $r / $r  $r // $r  $r % $r  $n % $r  -$r  abs($r)  float($n)  float($s)  $r - $r
        math.sqrt($r)  math.log($r)  round($r, $C)  min($r, $r)  max($r, $n)  math.copysign($r, $r)  math.fsum($l)
    """),
    "b": forms("""
        $a == $a  $a != $a  $n < $r  $n >= $n  $l < $l  $t <= $t  $l == $l  $d == $d  $d != $d  $q == $q  $o == $o
        $a in $i  $k in $d  $k not in $E  $s in $s  $a is $M  not $a  bool($a)  any($i)  all($i)  callable($a)
        isinstance($a, $T)  issubclass(type($a), $T)  hasattr($a, $A)  $s.startswith($s)  $E <= $E  $E == $E
        $t in $d.items()  $a in $d.values()  $b & $b  $b ^ $b  $n < $n <= $n  point < Point($n)  $r.is_integer()
        address in {id($M): 0}  id($M) == address  id($M) in {id($M), id($M)}  address in [id($M)]
    """),
    "s": forms("""
        $s + $s  $s * $C  $s[$n]  $s[$n:$n]  $s.upper()  $s.replace($s, 'x')  $s.strip($s)  '-'.join($i)  $s.zfill($C)
        chr($C + 98)  type($a).__name__  $s.title()  bin($n)  $s.center($C + 6, '*')  $s.removeprefix($s)
    """),
    "l": forms("""
        list($i)  sorted($i)  sorted($i, key=$f, reverse=$b)  $l + $l  $l * $C  $C * $l  $l[$n:]  $l[::$n]  $l.copy()
        [$a, *$i]  [$f(u) for u in $i]  [u for u in $i if u != $a]  $s.split()  $s.split($s, $n)  copy.copy($l)
        copy.deepcopy($l)  Bag($i)  heapq.nsmallest($n, $i)  list(itertools.accumulate($i))  list(heapq.merge($l, $l))
        list(itertools.chain.from_iterable([$i, $i]))  list(itertools.compress($i, $i))  list(reversed($i))
        [(u, list(w)) for u, w in itertools.groupby($i, $f)]  list(itertools.starmap(max, zip($i, $i)))
        [list(u) for u in itertools.tee($i)]  list(itertools.zip_longest($i, $i))  list(itertools.pairwise($i))
        list(zip($i, $i, strict=True))  list(itertools.takewhile($f, $i))  list(itertools.islice($i, $n, None))
    """),
    "t": forms("""
        tuple($i)  ($a, $a)  $t + $t  $t[$n:]  divmod($n, $n)  divmod($r, $n)  Pair($a, $a)  pair._replace(left=$a)
        $s.partition($s)  $d.popitem()  operator.itemgetter($n, $n)($l)  dataclasses.astuple(point)  $t * $C
    """),
    "d": forms("""
        dict($d)  {$k: $a, $k: $a}  {**$d, $k: $a}  $d | $d  $d.copy()  dict(zip($i, $i))  dict.fromkeys($i, $a)
        dict($d, k=$a)  {u: w for w, u in enumerate($i)}  collections.OrderedDict($d)  collections.Counter($i)
        copy.deepcopy($d)  pair._asdict()  dataclasses.asdict(point)  collections.defaultdict(int, $d)  Lookup($d)
    """),
    "q": forms("collections.deque($i)  collections.deque($i, $n)  $q.copy()  $q + $q  copy.copy($q)"),
    "o": forms("Thing($a)  Point($n, $n)  copy.copy($o)  copy.deepcopy($o)  point + $n  types.SimpleNamespace(x=$a)"),
    "v": forms("""
        $l[$n]  $t[$n]  $d[$k]  $q[$n]  $d.get($k)  $d.get($k, $a)  $d.pop($k)  $d.pop($k, $a)  $d.setdefault($k, $a)
        $l.pop()  $l.pop($n)  $q.popleft()  next(iter($i))  next(feed, $a)  $o.value  $o.held  $o.once  $a or $a
        getattr($o, $A)  getattr($a, $A, $a)  $a and $a  heapq.heappop($l)  operator.attrgetter($A)($o)  $a + $a
    """),
    "i": forms("""
        $l  $t  $d.keys()  $d.values()  $d.items()  iter($l)  iter($d)  reversed($l)  enumerate($i, $n)  zip($i, $i)
        map($f, $i)  filter($f, $i)  filter(None, $i)  produce($i)  (u for u in $i)  range($C, $C + 3)  $q  $s
        itertools.chain($i, $i)  iter($d.items())  reversed($d)  reversed($t)
    """),
}

RESULTS = forms("""
    repr($a)  str($a)  format($a)  format($n, '>4')  format($r, '.2f')  '%s %r' % ($a, $a)  '%d' % $n  ascii($a)
    '{} {!r}'.format($a, $a)  '{0[0]} {1.value}'.format($l, $o)  f'''{$n:3}{$r}{$l!r}{$b}'''  $n ** $C  $r ** $C
    set($i)  $E | $E  $E & $E  $E - $E  $E ^ $E  frozenset($i)  {$k, $k}  group.union($i)  len($E)  sorted($E & {1, 2})
    $d.items() & $d.items()  $d.keys() - $i  hash($n)  hash(($C, $C))  complex($n, $r)  slice($n, $n).indices($C + 1)
    bytes($C + 1)  $s.encode()  $i  $a  $f  $o.__class__  sys.exc_info()[:2]  functools.partial($f, $a)  $r ** $r
    $n * 2 ** 62 * $n  ($n + 2 ** 53) / $n  $n + 2 ** 53 == $r + 2 ** 53  $n * 1e308 * $r  $n << 70  round($r * $n)
    $n << $C
""")

STATEMENTS = forms(r"""
    p = $a  p = $i  p = $l  p = $d  GAIN = $C  $l.append($a)  $l.extend(list($i))  $l.insert($n, $a)  $l.remove($a)
    $l.sort()  $l.sort(key=$f, reverse=$b)  $l.reverse()  $l.clear()  $l[$n] = $a  $l[$n:$n] = $i  del $l[$n]
    del $l[::$n]  xs += $M  own *= $C  $l[$n] += $n  $d[$k] = $a  del $d[$k]  $d.update($d)  $d.update(k=$a)  $d.clear()
    table |= $d  d |= $d  $d[$k] += $n  default[$k].append($a)  ordered.move_to_end($k, $b)  ordered.popitem($b)
    $q.append($a)  $q.appendleft($a)  $q.rotate($n)  $q.extend(list($i))  $q.remove($a)  $q[$n] = $a  group.add($k)
    group.discard($k)  group.remove($k)  group.update($i)  group.difference_update($E)  $o.value = $a  $o.held = $a
    $o.extra = $a  del $o.value  setattr($o, $A, $a)  delattr($o, $A)  vars($o)[$A] = $a  vars($o).update(x=$a)
    Thing.rate = $n  heapq.heappush($l, $n)  heapq.heapify($l)  bisect.insort($l, $n)  p, _ = $i  _, *p = $i  n += $C
    assert $b, $a  raise KeyError($a) from ValueError($a)  raise ValueError($a) from None  print($a, $n, file=SINK)
    for u in itertools.islice($i, 5):\nout.append(u); $l.append($n)  for u in $d:\n$d[$k] = u  for u in $l:\n$l.pop()
    for u, w in $d.items():\n$d[u] = $a; out.append(w)  with contextlib.suppress(LookupError):\nout.append($d[$k])
    match $a:\ncase [u, *w]: out.append((u, w))\ncase {'k': u, **w}: out.append((u, w))\ncase int(u): out.append(u)
    match $a:\ncase Point(u, y=w): out.append((u, w))\ncase Thing(value=u) | str(u): out.append(u)\ncase 1 | None: p = 0
    out.append((lambda u, w=$a, *rest, k=0, **more: (u, w, rest, k, more))(*$i, **$d))  next($i)
    class Local(Thing):\nrate = $n\ndef scaled(self): return super().scaled() + n
""")

LIBRARY = forms("""
    textwrap.wrap($s, $n)  textwrap.indent($s, $s)  textwrap.shorten($s, $n + 6)  string.capwords($s)  shlex.quote($s)
    string.Template(chr(36) + 'k').safe_substitute($d)  string.Formatter().format('{0:>3}{1}', $n, $s)  shlex.join($l)
    statistics.mean($l)  statistics.median($i)  statistics.mode($i)  statistics.fmean($i)  statistics.pvariance($l)
    fractions.Fraction($n, $n) + $n  fractions.Fraction($r).limit_denominator($n)  posixpath.normpath($s + '/../x')
    posixpath.join($s, $s)  posixpath.splitext($s)  posixpath.commonprefix([$s, $s])  json.dumps($a, indent=$C)
    colorsys.rgb_to_hsv($r, $r, $n)  colorsys.hls_to_rgb($r, $r, $r)  difflib.SequenceMatcher(None, $s, $s).ratio()
    list(difflib.ndiff([$s], [$s]))  urllib.parse.quote($s)  urllib.parse.urlencode({$s: $n})  html.escape($s)
    base64.b32encode($s.encode())  calendar.isleap($n)  calendar.leapdays($n, $n)  fnmatch.translate($s)
    pprint.pformat($t)  re.sub('[a-c]', $s, $s)  re.split(',', $s)  collections.Counter($i).most_common($n)
    dict(collections.ChainMap($d, $d))  (collections.UserList($i) + $l).data  collections.UserDict($d).pop($k, $a)
    list(graphlib.TopologicalSorter({$k: $l}).static_order())  dataclasses.replace(point, y=$a)  Level($n)
    heapq.nlargest($n, $i, key=$f)  functools.reduce(max, $i, $n)  sorted($i, key=functools.cmp_to_key(operator.sub))
""")

CHANGES = forms("""
    n = $C + 2  n = $C  m = $C  m, n = 5, 4  n = True  r = $C / 4  r = 2  xs.append($C)  xs[0] = $C  xs = ys  ys = xs
    xs = bag  xs.clear()  d = ordered  d = lookup  d['k'] = $C  d.pop('m')  d[1] = 0  obj = other  obj = Thing(4)
    obj.value = xs  obj.rate = $C  Thing.rate = $C  Thing.extra = 1  Point.y = 3  GAIN = 7  cached.cache_clear()
    text = 'k'  point.x = 0  group.add(0)  queue.append(0)  ordered.move_to_end('a')  default.default_factory = int
    address = id(xs)  address = 0  slots.extra = 1  space.value = d  pair = (1, 2)  add = adder(2)  bag = xs
""")
