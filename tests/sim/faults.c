#include "faults.h"

#include "rdma.h"
#include "scenario.h"

struct outage {
    struct timer timer;
    int *count;
    struct device *device;
};

struct faults faults;

static struct {
    enum weather weather;
    int left;
    bool only_breaks; /* paths fail, but the network is never away */
    uint64_t traffic_left, traffic_most, heal_within, heal_by;
    struct timer timer;
    /* Calls fail in one of eight groups, by name, or the commonest would get all the failures. */
    uint64_t call_salt, call_odds, calls_left;
} plan;

static uint64_t duration(void)
{
    uint64_t most = plan.heal_by - now;
    return one_in(2) ? below(most) : spread(100 * US, MOST(most, 100 * US));
}

static void end_outage(struct timer *timer)
{
    struct outage *outage = (struct outage *)timer;
    TRACE("[a fault heals]");
    if (!--*outage->count && outage->device)
        device_tell(outage->device, IBV_EVENT_PORT_ACTIVE);
}

static struct outage *start_outage(int *count, uint64_t end)
{
    struct outage *outage = NEW(struct outage);
    outage->count = count;
    ++*count;
    timer_set(&outage->timer, end, end_outage);
    return outage;
}

static void set_down(int host, int cable, uint64_t end)
{
    struct device *device = &devices[host][cable];
    if (!ports[host][cable].down)
        device_tell(device, IBV_EVENT_PORT_ERR);
    start_outage(&ports[host][cable].down, end)->device = device;
}

static void drop_all(int host, int cable, uint64_t end)
{
    start_outage(&ports[host][cable].drops[TCP_TRAFFIC], end);
    start_outage(&ports[host][cable].drops[RDMA_TRAFFIC], end);
}

static void put_back(struct timer *timer)
{
    COUNT("fault: a device returns");
    device_insert(((struct outage *)timer)->device);
}

static void remove_device(struct device *device, uint64_t end)
{
    if (!device->present)
        return;
    COUNT("fault: device removal");
    device_remove(device);
    struct outage *outage = NEW(struct outage);
    outage->device = device;
    timer_set(&outage->timer, end, put_back);
}

static void break_network(void)
{
    /* Most traffic is on the first cable. */
    int host = (int)below((uint64_t)host_count), cable = one_in(scenario.spreads ? 2 : 4);
    uint64_t end = now + duration();
    TRACE("[host %d, cable %d, for %.3f s:]", host, cable, (double)(end - now) / SECOND);
    switch (below(10)) {
    case 0:
        COUNT("fault: a link is set down");
        set_down(host, cable, end);
        break;
    case 1:
        COUNT("fault: a cable is cut");
        for (host = 0; host < host_count; host++)
            set_down(host, cable, end);
        break;
    case 2:
        COUNT("fault: partition");
        for (int i = 0; i < host_count * CABLES; i++)
            drop_all(i / CABLES, i % CABLES, end);
        break;
    case 3:
        COUNT("fault: one-way partition");
        drop_all(host, cable, end);
        if (one_in(2))
            drop_all(host, !cable, end);
        break;
    case 4:
        COUNT("fault: RDMA alone is dropped");
        for (cable = 0; cable < CABLES; cable++)
            start_outage(&ports[host][cable].drops[RDMA_TRAFFIC], end);
        break;
    case 5:
        COUNT("fault: MTU black hole");
        start_outage(&ports[host][cable].narrow, end);
        break;
    case 6:
        COUNT("fault: loss");
        start_outage(&ports[host][cable].lossy, end);
        break;
    case 7:
        COUNT("fault: delay");
        start_outage(&ports[host][cable].slow, end);
        break;
    default:
        remove_device(&devices[host][cable], end);
    }
}

static void break_path(void)
{
    if (!one_in(3) && qp_break_one())
        COUNT("fault: a queue pair fails");
    else
        tcp_reset_one();
}

static struct process *pick_process(void)
{
    struct process *chosen = NULL;
    uint64_t seen = 0;
    for (struct process *each = processes; each; each = each->next)
        if (!each->ended && one_in(++seen))
            chosen = each;
    return chosen;
}

static void stall(uint64_t time)
{
    struct process *process = pick_process();
    COUNT("fault: a process stalls");
    faults.stalled = true;
    TRACE("[%s, for %.3f s]", process->name, (double)time / SECOND);
    process->stalled_until = MOST(process->stalled_until, now + time);
}

static void kill_one(void)
{
    struct process *process = pick_process();
    bool silent = one_in(2);
    if (silent)
        COUNT("fault: a process vanishes");
    else
        COUNT("fault: a process is killed");
    process_kill(process, silent);
    faults.mourn(process);
}

static void fail_calls(void)
{
    plan.call_salt = below(UINT32_MAX);
    plan.call_odds = spread(1, 16);
    plan.calls_left = spread(1, 4);
}

static void strike(struct timer *timer);

static void plan_next(void)
{
    plan.traffic_left = spread(1, plan.traffic_most);
    if (plan.left-- > 0)
        timer_set(&plan.timer, now + spread(MS, 8 * SECOND), strike);
}

static void strike(struct timer *timer)
{
    (void)timer;
    if (!faults.struck)
        plan.heal_by = now + plan.heal_within;
    if (now >= plan.heal_by)
        return;
    faults.struck = true;
    if (plan.weather == STALLS || (plan.weather != FAILING && !plan.only_breaks && one_in(8)))
        stall(duration());
    else if (plan.weather == FAILING || (plan.weather == HARSH && one_in(5)))
        fail_calls();
    else if (plan.weather == HARSH && one_in(4))
        kill_one();
    else if (plan.only_breaks || one_in(5))
        break_path();
    else
        break_network();
    plan_next();
}

void faults_reset(void)
{
    memset(&plan, 0, sizeof plan);
    faults = (struct faults){.mourn = scenario_mourn};
}

void faults_start(enum weather weather, uint64_t heal_within)
{
    if (plan.weather || weather == CALM)
        return;
    plan.weather = weather;
    plan.heal_within = heal_within;
    plan.only_breaks = weather == HEALING && one_in(4);
    plan.left = (int)spread(1, 12) * (host_count / 2);
    plan.traffic_most = host_count > 2 ? 10000 : 300;
    plan_next();
    if (weather == FAILING && one_in(2))
        strike(NULL);
}

void faults_see_traffic(void)
{
    if (plan.timer.slot && plan.traffic_left && !--plan.traffic_left)
        timer_set(&plan.timer, now, strike);
}

bool faults_fail_call(const char *name)
{
    if (!plan.calls_left)
        return false;
    uint64_t hash = plan.call_salt;
    while (*name)
        hash = (hash + (uint8_t)*name++) * 0x9e3779b97f4a7c15;
    if (hash >> 61 || !one_in(plan.call_odds))
        return false;
    plan.calls_left--;
    return true;
}
