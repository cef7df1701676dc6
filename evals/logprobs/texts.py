"""Passages of different kinds, so that many experts are chosen. Written by a model."""

TEXTS = (
    "The ferry left an hour late, and by then the fog had swallowed the far shore. Marta counted "
    "the crates again, found one missing, and decided not to mention it until the captain had "
    "eaten. He was a reasonable man after soup. Below deck somebody was tuning a fiddle, badly, "
    "and the goats had begun to answer it.",
    "def merge(left, right):\n    result, i, j = [], 0, 0\n"
    "    while i < len(left) and j < len(right):\n        if right[j] < left[i]:\n"
    "            result.append(right[j])\n            j += 1\n        else:\n"
    "            result.append(left[i])\n            i += 1\n"
    "    return result + left[i:] + right[j:]\n",
    "Question: A printer makes 18 pages a minute and jams once every 90 pages. Each jam takes 2 "
    "minutes to clear. How long do 450 pages take, if the last jam is left alone?\nAnswer: "
    "Printing takes 450 / 18 = 25 minutes. There are 450 / 90 = 5 jams, and 4 are cleared, which "
    "takes 8 minutes. In all, 25 + 8 = 33 minutes.",
    "Water is densest at about four degrees Celsius, so a lake cools from the top and then stops "
    "mixing. Ice forms on the surface and insulates what lies beneath. In spring the upper layer "
    "warms, sinks and carries oxygen to the bottom, while nutrients rise; the bloom of algae that "
    "follows feeds the rest of the food web.",
    "Le marché ouvre à sept heures, mais les meilleurs fromages sont partis avant huit. Ma voisine "
    "y va à vélo, même sous la pluie.\nDer Zug nach Leipzig fällt heute aus; bitte benutzen Sie "
    "den Bus vor dem Bahnhof.\n图书馆周一闭馆，其余时间从早上九点开放到晚上八点。",
    '{"order": 70412, "status": "shipped", "items": [{"sku": "KB-220", "quantity": 2, "price": '
    '34.5}, {"sku": "MS-018", "quantity": 1, "price": 12.0}], "gift": false}\n'
    "SELECT customer_id, SUM(price * quantity) AS total FROM orders WHERE status = 'shipped' "
    "GROUP BY customer_id ORDER BY total DESC LIMIT 10;",
    "Customer: My sourdough comes out flat and gummy. What am I doing wrong?\nBaker: Most likely "
    "the starter is weak. Does it double within six hours of feeding?\nCustomer: More like twelve."
    "\nBaker: Then feed it twice a day for a week, keep it somewhere warm, and let the loaf cool "
    "completely before you cut it.",
    "The tenant shall give thirty days' written notice before leaving. The deposit, less the cost "
    "of any damage beyond ordinary wear, shall be returned within two weeks of the keys being "
    "handed back. Nothing in this agreement limits a right that either party has by statute, and "
    "any change must be signed by both.",
)
