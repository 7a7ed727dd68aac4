// Refusing a processor that would stop at an illegal instruction.

#include <stdio.h>

#include "library.h"

#ifdef __x86_64__
#include <cpuid.h>

static unsigned saved_state(void) {
  unsigned a, b, c, d;
  __cpuid(1, a, b, c, d);
  if (!(c & bit_OSXSAVE)) return 0;
  __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return a;
}

static bool has(const Extension* wanted) {
  unsigned answers[4] = {0};
  __get_cpuid_count(wanted->leaf, wanted->subleaf, answers, answers + 1, answers + 2, answers + 3);
  bool is_saved = (saved_state() & wanted->state) == wanted->state;
  return is_saved && answers[wanted->answer] >> wanted->bit & 1;
}
#else
#include <sys/auxv.h>

static bool has(const Extension* wanted) { return getauxval(wanted->leaf) >> wanted->bit & 1; }
#endif

int autosched_check_processor(Processor* processor) {
  if (processor->is_checked) return 0;
  char missing[400];
  size_t length = 0;
  for (const Extension* each = processor->extensions; each->name; each++) {
    if (!has(each) && length < sizeof missing) {
      length += snprintf(missing + length, sizeof missing - length, ", %s", each->name);
    }
  }
  if (length) {
    return autosched_fail("The kernel is for %s; this CPU lacks %s.", processor->name, missing + 2);
  }
  processor->is_checked = true;
  return 0;
}
