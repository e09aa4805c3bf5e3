// What stands on a screen that has nothing to show.

import { Icon, type IconName } from "./Icon";

export function Blank({ icon, title, text }: { icon?: IconName; title: string; text?: string }) {
  return (
    <div class="blank">
      {icon ? <Icon name={icon} /> : <img src="console/icon.svg" alt="" />}
      <h2>{title}</h2>
      {text && <p>{text}</p>}
    </div>
  );
}
