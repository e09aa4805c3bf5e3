// Starts the console.

import { render } from "preact";
import { App } from "./shell/App";
import { watchAim } from "./ui/aim";
import { language } from "./words/translate";
import "./styles/index.css";

document.documentElement.lang = language;
watchAim();
render(<App />, document.body.appendChild(document.createElement("div")));
