// An image that came with a message, or a file to save. Nothing is fetched from elsewhere.

import type { Schemas } from "../api/types";
import { ExternalLink } from "../ui/ExternalLink";
import { t } from "../words/translate";

export function Attachment({ media: { mime_type, data, url, name } }: { media: Schemas["Media"] }) {
  if (data && /^image\/(png|jpeg|gif|webp)$/.test(mime_type)) {
    return <img src={`data:${mime_type};base64,${data}`} alt={name ?? t("Image")} />;
  }
  const label = name ?? url ?? mime_type;
  return (
    <div class="file">
      {data ? (
        <a href={`data:application/octet-stream;base64,${data}`} download={name ?? ""}>
          {label}
        </a>
      ) : (
        <ExternalLink href={url ?? ""}>{label}</ExternalLink>
      )}
    </div>
  );
}
