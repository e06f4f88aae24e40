import colorsys

_GOLDEN = 0.381966  # Of a turn, so that hues stay apart however many there are.


def colour(number: int) -> str:
    shares = colorsys.hsv_to_rgb(
        (0.58 + number * _GOLDEN) % 1, 0.75, 0.95 - 0.2 * (number // 5 % 2)
    )
    return "#" + "".join(f"{round(255 * share):02x}" for share in shares)
