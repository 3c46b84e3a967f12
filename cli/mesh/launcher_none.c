#include "../report.h"
#include "launcher.h"

bool launcher_join(struct launcher *launcher)
{
    (void)launcher;
    fail("mesh needs PMIx, and this verbline was built without it (install libpmix-dev, and build "
         "again)");
    return false;
}
