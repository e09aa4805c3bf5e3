// Bundles the console into the Python package. With --check, it fails if that copy is stale.

import { readFile, readdir, writeFile } from "node:fs/promises";
import { relative } from "node:path";
import { build } from "esbuild";

const outdir = "../src/turnlog/server/console";
const banner = "/* Generated from console/ by `make console`. Do not edit. See licenses.txt. */";

const { outputFiles, metafile } = await build({
  entryPoints: { console: "src/main.tsx" },
  outdir,
  bundle: true,
  minify: true,
  format: "esm",
  charset: "utf8",
  legalComments: "none",
  banner: { js: banner, css: banner },
  metafile: true,
  write: false,
});

/** The licence of each package that is in the bundle. */
async function licenses() {
  const folders = Object.keys(metafile.inputs).map(
    (path) => /^node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0],
  );
  const texts = [...new Set(folders.filter(Boolean))].sort().map(async (folder) => {
    const file = (await readdir(folder)).sort().find((name) => /^licen[sc]e/i.test(name));
    const text = await readFile(`${folder}/${file}`, "utf8");
    return `# ${relative("node_modules", folder)}\n\n${text.trim()}\n`;
  });
  return (await Promise.all(texts)).join("\n");
}

const files = [...outputFiles, { path: `${outdir}/licenses.txt`, text: await licenses() }];
for (const { path, text } of files) {
  if (!process.argv.includes("--check")) {
    await writeFile(path, text);
  } else if (text !== (await readFile(path, "utf8"))) {
    console.error(`${relative("..", path)} is stale. Run \`make console\`, and commit the result.`);
    process.exitCode = 1;
  }
}
