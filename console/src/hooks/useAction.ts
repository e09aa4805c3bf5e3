// Runs what a person asks for, one thing at a time, and keeps the reason if it fails.

import { useRef, useState } from "preact/hooks";

export interface Action {
  run: (work: () => Promise<unknown>) => void;
  isBusy: boolean;
  failure: unknown;
}

export function useAction(): Action {
  const isRunning = useRef(false);
  const [state, setState] = useState<Omit<Action, "run">>({ isBusy: false, failure: null });

  async function run(work: () => Promise<unknown>) {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ isBusy: true, failure: null });
    let failure: unknown = null;
    try {
      await work();
    } catch (error) {
      failure = error;
    }
    isRunning.current = false;
    setState({ isBusy: false, failure });
  }

  return { ...state, run: (work) => void run(work) };
}
