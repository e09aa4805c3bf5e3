// Keeps Markdown from eating the characters of sums, masked numbers and paths.
//
// CommonMark reads `3*5=15, 2*4=8` as emphasis, and the `\_` of a Windows path as an escape. Such
// characters pass through the parser as Unicode's noncharacters, which no text holds.

const MARKS = ["*", "\\", "_"];
const FIRST_STAND_IN = 0xfdd0;
const NOTHING = String.fromCharCode(FIRST_STAND_IN + MARKS.length);

const LITERAL_STARS = new RegExp(
  [
    /(?<=[A-Za-z\d])\*+(?=[A-Za-z\d@])/, // 3*5, 138**5678, j***@example.org
    /(?<=[\d)])\*(?=[(\d]|-\d)/, // (1+2)*(3+4)
    /(?<=\p{sc=Han})\*(?=[\p{sc=Han}\d])|(?<=\d)\*(?=\p{sc=Han})/u, // 王*明, 5元*3
    /\*{4,}/,
  ]
    .map((each) => each.source)
    .join("|"),
  "gu",
);
const STARS_IN_ADDRESS = /(?<=[\w@.])\*+(?=@|\.?\w)|^\*(?=\w+\*+@)|^\*+(?=@)/g;
const IS_WINDOWS_PATH = /[A-Za-z]:\\|\\[\p{L}\d]/u;
const IN_WINDOWS_PATH = /\\+\*?|(?<=.)_|\*(?=\.\w)/g;
const IN_FILE_NAME = /(?<=\/)(?:_+|\*(?=[./]))|(?<!_)_+(?=\.\w|\/)|\*(?=\.[a-z])/g;

// CommonMark does not close `**注意：**请`, as the punctuation is followed by no space.
const BOLD_WITH_PUNCTUATION =
  /\*\*([“‘（《【「][^*\n]*|[^*\s][^*\n]*[”’）》】」：，。！？；、])\*\*/g;

const hidden = (text: string) =>
  text.replace(/[*\\_]/g, (mark) => String.fromCharCode(FIRST_STAND_IN + MARKS.indexOf(mark)));

function protectWord(word: string): string {
  if (/^\*+$|:\/\//.test(word)) return word;
  if (word.includes("@")) word = word.replace(STARS_IN_ADDRESS, hidden);
  if (IS_WINDOWS_PATH.test(word)) word = word.replace(IN_WINDOWS_PATH, hidden);
  return word.replace(IN_FILE_NAME, hidden).replace(LITERAL_STARS, hidden);
}

export const protect = (text: string) =>
  text.replace(/\S+/g, protectWord).replace(BOLD_WITH_PUNCTUATION, `**${NOTHING}$1${NOTHING}**`);

export const restore = (text: string) =>
  text.replace(/[\ufdd0-\ufdd3]/g, (char) => MARKS[char.charCodeAt(0) - FIRST_STAND_IN] ?? "");
