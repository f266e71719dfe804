/* What the preloaded libraries share. PRELOAD_LOG names the file that they report to. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <infiniband/verbs.h>

/* These macros would hide the functions of the same names. */
#undef ibv_query_port
#undef ibv_reg_mr

/*
 * The function of this name in rdma-core. Call none directly: these libraries are not linked with
 * it, and would get the oldest version of the symbol, whose structs differ.
 */
#define REAL(name) ((typeof(name) *)dlsym(RTLD_NEXT, #name))

#define REPORT(...)                                             \
	do {                                                    \
		FILE *log = fopen(getenv("PRELOAD_LOG"), "ae"); \
		fprintf(log, __VA_ARGS__);                      \
		fclose(log);                                    \
	} while (0)

/* Whether the file exists that this environment variable names. A test makes it as a signal. */
static inline int file_exists(const char *variable)
{
	const char *path = getenv(variable);

	return path && !access(path, F_OK);
}
