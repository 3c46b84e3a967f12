/* Items that have no fixed place in their message, as in NFSv4's COMPOUND. */
#include "rig.h"

#define COMPOUND 40

static blob *first_blob(const steps *list)
{
    for (u_int i = 0; i < list->steps_len; i++)
        if (list->steps_val[i].has_blob)
            return &list->steps_val[i].step_u.given;
    return NULL;
}

static char **find_item(void *list)
{
    blob *found = first_blob(list);
    return found ? &found->data.data_val : NULL;
}

static size_t count_item(void *list)
{
    const blob *found = first_blob(list);
    return found ? found->count : 0;
}

static void serve_steps(struct svc_req *request, SVCXPRT *transport)
{
    steps list = {0};
    EQUAL(request->rq_proc, COMPOUND);
    CHECK(svc_getargs(transport, (xdrproc_t)xdr_steps, (char *)&list));
    for (step *each = list.steps_val; each < list.steps_val + list.steps_len; each++) {
        if (!each->has_blob)
            continue;
        blob answer = answer_to(&each->step_u.given);
        free_blob(&each->step_u.given);
        each->step_u.given = answer;
    }
    CHECK(svc_sendreply(transport, (xdrproc_t)xdr_steps, &list));
    CHECK(svc_freeargs(transport, (xdrproc_t)xdr_steps, (char *)&list));
}

/* Four steps, with a blob in each place that `blobs` has a bit for. */
static void call_steps(CLIENT *client, unsigned blobs, u_int size)
{
    step given[4];
    for (u_int i = 0; i < COUNT(given); i++)
        given[i] = blobs >> i & 1 ? (step){TRUE, {.given = make_blob(2 * i, size + i, size - i)}}
                                  : (step){FALSE, {.number = i}};
    steps list = {COUNT(given), given}, got = {0};
    EQUAL(clnt_call(client, COMPOUND, (xdrproc_t)xdr_steps, (char *)&list, (xdrproc_t)xdr_steps,
                    (char *)&got, PATIENT),
          RPC_SUCCESS);
    EQUAL(got.steps_len, COUNT(given));
    for (u_int i = 0; i < COUNT(given); i++) {
        EQUAL(got.steps_val[i].has_blob, given[i].has_blob);
        if (given[i].has_blob) {
            check_answer(&got.steps_val[i].step_u.given, 2 * i, size - i);
            free_blob(&given[i].step_u.given);
        } else {
            EQUAL(got.steps_val[i].step_u.number, i);
        }
    }
    free(got.steps_val);
}

TEST(an_item_is_placed_wherever_it_lies)
{
    static const struct vbl_rpc_binding binding =
        VBL_INIT(struct vbl_rpc_binding, PROBE, PROBE_2, COMPOUND, .max_results = 32 * KIB,
                 .find_argument = find_item, .find_result = find_item, .count_result = count_item);
    options.bindings = &binding;
    options.binding_count = 1;
    dispatcher = serve_steps;
    start_service(NULL);
    CLIENT *client = dial();
    for (unsigned blobs = 0; blobs < 16; blobs++) {
        note("blobs %#x", blobs);
        call_steps(client, blobs, 9001);
        EQUAL(info_of(client).read_chunks, target.bits & ON_CHUNKS ? blobs : 0);
        EQUAL(info_of(client).write_chunks, target.bits & ON_CHUNKS ? blobs : 0);
    }
    call_steps(client, 6, 3);
    clnt_destroy(client);
}
