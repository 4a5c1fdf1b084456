// Saves any figure as SVG or PNG. A saved figure stands alone, so it gets its title, its key and the dictionary's name,
// and its file is named after them.

import { byId, html, svg, visible } from "dom.js";
import { FONT, paragraph, stacked } from "marks.js";

const PNG_SCALE = 4;
const MARGIN = 12;
const LEAST_WIDTH = 300;
const LONGEST_FILE_NAME = 120;

/** Returns the buttons. `content()` returns, or promises, the figure's `drawing`, its `title` and any `key` in words. */
export function saveButtons(name, content) {
  const button = (format, convert) => {
    async function onclick() {
      const { drawing, title, key } = await content();
      const source = new XMLSerializer().serializeToString(titled(drawing, visible(title), key));
      download(`${fileName(title)}.${format.toLowerCase()}`, await convert(source));
    }
    return html("button", { onclick, "aria-label": `Save “${name}” as ${format}` }, format);
  };
  return [button("SVG", svgUrl), button("PNG", pngUrl)];
}

/** Adds the buttons to a figure that Python drew. */
export function addSaving(element) {
  const image = element.querySelector("img");
  async function content() {
    const source = await (await fetch(image.src)).text();
    return { drawing: new DOMParser().parseFromString(source, "image/svg+xml").documentElement, title: image.alt };
  }
  element.append(html("div", { class: "tools" }, saveButtons(image.alt, content)));
}

function titled(drawing, title, key = "") {
  const width = Math.max(drawing.width.baseVal.value, LEAST_WIDTH);
  const { height, children } = stacked(
    paragraph(title, width, { "font-size": 14, "font-weight": 700 }),
    paragraph(visible(`From the report on ${document.title} · ${byId("top").querySelector("p").innerText}`), width),
    { height: MARGIN / 2 },
    { height: drawing.height.baseVal.value, children: drawing.cloneNode(true) },
    paragraph(visible(key), width),
  );
  const size = { width: Math.ceil(width + 2 * MARGIN), height: Math.ceil(height + 2 * MARGIN) };
  const content = svg("g", { transform: `translate(${MARGIN} ${MARGIN})` }, children);
  const frame = { ...size, viewBox: `0 0 ${size.width} ${size.height}`, "font-family": FONT };
  return svg("svg", frame, svg("title", {}, title), svg("rect", { ...size, fill: "white" }), content);
}

/** Names a file after the model, the layer and the title. A long name keeps both of its ends, where titles differ. */
function fileName(title) {
  const letters = [...`${document.title.split("/").at(-1)} ${title}`.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu).join("-")];
  if (letters.length > LONGEST_FILE_NAME) letters.splice(LONGEST_FILE_NAME / 2, letters.length - LONGEST_FILE_NAME, "-");
  return letters.join("");
}

const svgUrl = (source) => `data:image/svg+xml,${encodeURIComponent(source)}`;

async function pngUrl(source) {
  const image = html("img", { src: svgUrl(source) });
  await image.decode();
  const canvas = html("canvas", { width: PNG_SCALE * image.width, height: PNG_SCALE * image.height });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL();
}

async function download(name, dataUrl) {
  const href = URL.createObjectURL(await (await fetch(dataUrl)).blob()); // browsers refuse a long link
  html("a", { href, download: name }).click();
}
