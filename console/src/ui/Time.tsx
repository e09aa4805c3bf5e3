// A time, as "5m ago", with the exact one as its tooltip.

import { clock, relative } from "../words/format";

export const Time = ({ at }: { at: number }) => <time title={clock(at)}>{relative(at)}</time>;
